"""Serves an export on this machine: python examples/serve.py EXPORT PORT. Post a JPEG or PNG file to it."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import tensorflow as tf

model = tf.saved_model.load(sys.argv[1])
names = json.loads(Path(sys.argv[1], "assets.extra/class_names.json").read_text())


class Classify(BaseHTTPRequestHandler):
    def do_POST(self):
        file = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            found = model.signatures["serving_bytes"](image_bytes=tf.constant([file]))
        except tf.errors.OpError:
            self.send_error(400, "Post a JPEG or PNG file")
            return
        best = int(found["classes"][0])
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(
            json.dumps({"label": names[best], "probability": float(found["probabilities"][0, best])}).encode()
        )


HTTPServer(("127.0.0.1", int(sys.argv[2])), Classify).serve_forever()
