"""Any bytes of any GGUF type unpack as the gguf package decodes them, and can be packed."""

import gguf
import numpy as np

from reprise.backends.cpu import _native
from reprise.backends.cpu.packing import Packer
from reprise.models.gguf.blocks import QUANTIZED, read_weight
from tests.fuzz.choices import Choices

KINDS = [gguf.GGMLQuantizationType[name] for name in QUANTIZED]
DEVICES = [_native.Device(name, 1) for name in _native.instruction_sets()]


def check(data):
    choices = Choices(data)
    kind, device, rows = choices.pick(KINDS), choices.pick(DEVICES), 1 + choices.below(3)
    size = (1 + choices.below(3)) * gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.resize(np.frombuffer(choices.take(127) or b"\0", np.uint8), (rows, size))
    with np.errstate(all="ignore"):
        weight, expected = read_weight(kind, blocks), gguf.dequantize(blocks, kind)
        ours = weight.floats()
    finite = np.isfinite(expected).all(1)
    assert np.array_equal(ours[finite], expected[finite]), kind
    Packer(device, _native.MatrixFormat.half).pack([weight], None, None)
