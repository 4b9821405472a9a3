"""ICC profiles with Display P3's primaries, written by hand."""

import struct

import numpy as np

P3 = np.array([[0.51512, 0.24120, -0.00105], [0.29198, 0.69225, 0.04189], [0.15710, 0.06657, 0.78407]])
D50 = 0.9642, 1.0, 0.8249


def fixed(*numbers):
    return struct.pack(f">{len(numbers)}i", *(round(each * 2**16) for each in numbers))


def light(levels):
    """sRGB's curve, from 0 to 1."""
    return np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92)


CURVES = {
    "formula": b"para\0\0\0\0\0\3\0\0" + fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045),
    "power": b"curv\0\0\0\0\0\0\0\1" + struct.pack(">H", 563) + b"\0\0",
    "table": b"curv\0\0\0\0\0\0\4\0" + np.rint(65535 * light(np.linspace(0, 1, 1024))).astype(">u2").tobytes(),
}


def wide_gamut(curve="formula"):
    tags = {name: b"XYZ \0\0\0\0" + fixed(*own) for name, own in zip((b"rXYZ", b"gXYZ", b"bXYZ", b"wtpt"), [*P3, D50])}
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), CURVES[curve])
    starts = np.cumsum([132 + 12 * len(tags), *map(len, tags.values())]).tolist()
    header = struct.pack(">I4x4s4s4s4s12x4s28x", starts[-1], b"\4\0\0\0", b"mntr", b"RGB ", b"XYZ ", b"acsp") + fixed(
        *D50
    )
    table = b"".join(struct.pack(">4sII", name, start, len(tags[name])) for name, start in zip(tags, starts))
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + b"".join(tags.values())
