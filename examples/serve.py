"""Serves an export on this machine: python examples/serve.py EXPORT PORT. Post a JPEG or PNG file to it.

It needs TensorFlow, Flask and Waitress, which `pip install '.[serve]'` installs.
"""

import json
import sys
from pathlib import Path

import flask
import tensorflow as tf
import waitress

model = tf.saved_model.load(sys.argv[1])
names = json.loads(Path(sys.argv[1], "assets.extra/class_names.json").read_text())
app = flask.Flask(__name__)


@app.post("/")
@app.post("/<path:_>")
def classify(_=None):
    try:
        found = model.signatures["serving_bytes"](image_bytes=tf.constant([flask.request.get_data()]))
    except tf.errors.OpError:
        return {"error": "Post a whole JPEG or PNG file of at most 120 million pixels."}, 400
    best = int(found["classes"][0])
    return {"label": names[best], "probability": float(found["probabilities"][0, best])}


# Waitress reads each request whole before a thread takes it, so a slow or idle client holds up no other.
limits = {"connection_limit": 500, "channel_timeout": 30, "max_request_body_size": 2**26}
waitress.serve(app, host="127.0.0.1", port=int(sys.argv[2]), threads=4, asyncore_use_poll=True, **limits)
