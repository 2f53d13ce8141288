"""Whatever a GGUF file's header holds, it describes a model or gets a ModelError."""

import struct
import tarfile
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import gguf

from reprise.errors import ModelError
from reprise.models.gguf.header import File
from reprise.models.gguf.mmproj.finding import MmprojFinder
from reprise.models.gguf.model import GgufModel
from tests.fuzz.choices import Choices

ARCHIVE = Path(__file__).parents[1] / "fixtures/gguf/models.tar.xz"
NOWHERE = Path("/nonexistent/model.gguf")
WORDS = [struct.pack("<I", n) for n in (*range(14), 31, 64, 2**16, 2**30, 2**31, 2**32 - 1)]
WORDS += [struct.pack("<f", x) for x in (-1, 1e-40, 0.5, 1e38, float("inf"), float("nan"))]


@cache
def sound_files():
    """Each file, with where the parts of each key and of some tensors' entries start."""
    files = []
    with tarfile.open(ARCHIVE) as archive, tempfile.TemporaryDirectory() as folder:
        for member in archive:
            if member.name.endswith(".gguf") and not member.name.startswith("split"):
                (path := Path(folder, member.name)).write_bytes(archive.extractfile(member).read())
                reader = gguf.GGUFReader(path)
                fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:4])]
                files.append((path.read_bytes(), list(map(starts_of_parts, fields))))
    return files


def starts_of_parts(field):
    """The last is its value, or an early one of its values."""
    return [
        field.offset + sum(p.nbytes for p in field.parts[:n]) for n in range(len(field.parts[:7]))
    ]


def check(data):
    choices = Choices(data)
    sound, fields = choices.pick(sound_files())
    content = bytearray(sound)
    for _ in range(1 + choices.below(3)):
        starts = choices.pick(fields)
        at = choices.pick([*starts, *starts[-1:] * 12]) + choices.pick([0] * 6 + [1, 4, 9])
        new = choices.pick(WORDS) if choices.below(4) else choices.take(1)
        content[at : at + len(new)] = new
    file = File(NOWHERE, len(content), lambda start, stop: bytes(content[start:stop]))
    model = GgufModel("model", [file], MmprojFinder(NOWHERE, NOWHERE.parent))
    with suppress(ModelError):
        assert model.spec().layers
        assert model.weight_bytes() > 0
        model.generation_config()
        model.check_tokenizer()
