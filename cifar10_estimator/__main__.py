from cifar10_estimator.cli import main

main()
