"""python main.py --model=examples.my_net:MyNet --job-dir=jobs/mine"""

from cifar10_estimator import Network


class MyNet(Network):
    def logits(self, net, x):
        for stage, channels in enumerate((32, 64, 128), 1):
            x = net.conv(f"conv{stage}", x, channels)
            x = net.norm(f"norm{stage}", x, relu=True)
            x = net.record(f"stage{stage}", net.max_pool(x))
        x = net.dropout("dropout", net.global_pool(x), rate=0.2)
        return net.head("logits", x, self.num_classes)
