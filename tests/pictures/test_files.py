"""Pictures as people save them, and the addresses that they come from."""

import itertools
import struct
import threading
import time
import zlib
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from reprise import InvalidValue
from reprise.config import EngineConfig
from reprise.pictures import addresses, reader
from reprise.pictures.decoding import decode
from tests.pictures.drawing import address, drawn, encoded, saved

IMAGE = drawn(40, 24)
GREY = IMAGE.convert("L")
PNG = saved(IMAGE)


def read(*given, **options):
    return reader.PictureReader(EngineConfig(**options)).read(given, b"", "messages")


def rotated(kind, **options):
    (exif := Image.Exif())[0x0112] = 6
    return saved(IMAGE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def half_clear(mode):
    image = GREY.convert(mode)
    image.putalpha(Image.fromarray(np.tile(np.uint8([0, 255]).repeat(20), (24, 1))))
    return image


WHITENED = np.where(np.arange(40) < 20, 255, GREY)
LOSSLESS = {
    "webp": (saved(IMAGE, "WEBP", lossless=True), IMAGE),
    "rotated png": (rotated("PNG"), IMAGE),
    "rotated webp": (rotated("WEBP", lossless=True), IMAGE),
    "grey": (saved(GREY), GREY),
    "16-bit": (saved(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY),
    "transparent": (saved(half_clear("RGBA")), WHITENED),
    "transparent grey": (saved(half_clear("LA")), WHITENED),
    "transparent gif": (
        saved(Image.fromarray(np.where(np.arange(40) < 20, 0, GREY)), "GIF", transparency=0),
        WHITENED,
    ),
    "film": (saved(GREY, "GIF", save_all=True, append_images=[drawn(40, 24, 1)]), GREY),
}
FINE = {"quality": 100, "subsampling": 0}
LOSSY = {
    "rotated jpeg": rotated("JPEG", **FINE),
    "progressive": saved(IMAGE, "JPEG", progressive=True, **FINE),
    "cmyk": saved(IMAGE.convert("CMYK"), "JPEG", **FINE),
    "a camera's pair": saved(IMAGE, "MPO", save_all=True, append_images=[GREY], **FINE),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_a_file_is_what_a_viewer_shows(name):
    file, shown = LOSSLESS[name]
    expected = Image.fromarray(np.asarray(shown, np.uint8)).convert("RGB")
    assert read(address(file)) == read(expected)


@pytest.mark.parametrize("name", LOSSY)
def test_a_jpeg_is_about_what_a_viewer_shows(name):
    assert np.abs(np.asarray(decode(LOSSY[name]), int) - IMAGE).mean() < 2


@pytest.mark.parametrize(
    "written",
    [
        f"DATA:IMAGE/JPEG;BASE64,{encoded(PNG)}",
        f" data:;base64,{encoded(PNG).rstrip('=')}\r\n",
        "data:image/png;charset=utf-8;base64," + encoded(PNG).replace("A", "A\r\n"),
        "data:image/png;base64," + encoded(PNG).replace("+", "-").replace("/", "_"),
        "data:image/png;base64," + quote(encoded(PNG), safe=""),
        "data:image/png," + quote(PNG),
    ],
    ids=itertools.count(),
)
def test_a_data_address_however_it_is_written(written):
    assert read(written) == read(IMAGE)


def claiming(width, height):
    """A file whose header has that size."""
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + PNG[24:29]
    return address(PNG[:12] + header + zlib.crc32(header).to_bytes(4) + PNG[33:])


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (address(PNG[:200]), "is damaged"),
        (address(saved(IMAGE, "JPEG")[:-300]), "is damaged"),
        (address(saved(IMAGE, "BMP")), "is not a PNG, JPEG, WebP or GIF"),
        ("data:,", "is not a PNG"),
        ("data:;base64,A", "is not valid base64"),
        ("data:;base64," + "A" * (28 << 20), "is over 20 MiB"),
        (claiming(8000, 8000), "has more than 52,000,000 pixels"),
        (claiming(99999, 99999), "has more than 52,000,000 pixels"),
        (claiming(1, 65536), "has a side of more than 65,535 pixels"),
        (np.zeros((3, 9, 9)), "must be an array of uint8"),
        ("cat.png", "has no data:, http:"),
        (None, "has no address or data"),
        (Image.new("RGB", (0, 3)), "has no pixels"),
    ],
    ids=itertools.count(),
)
def test_a_bad_picture_is_named(given, reason):
    with pytest.raises(InvalidValue, match=f"^Picture 2 of messages {reason}"):
        read(IMAGE, given)


def test_too_many_pictures_or_pixels_are_refused_before_any_is_decoded(monkeypatch):
    monkeypatch.setattr(reader, "identify", None)
    for limit in {"image": 2}, '{"video": 9, "image": {"width": 512, "count": 2}}', "image=2":
        with pytest.raises(InvalidValue, match="has 3 pictures, and may have 2"):
            read(*[IMAGE] * 3, limit_mm_per_prompt=limit)
    with pytest.raises(InvalidValue, match="Picture 11 of messages brings them to over"):
        read(*[claiming(7000, 7000)] * 12)


def test_a_file_is_read_only_under_the_allowed_folder(tmp_path):
    (folder := tmp_path / "allowed").mkdir()
    for path in folder / "a page.png", tmp_path / "allowed-not.png":
        path.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "allowed-not.png")
    inside, options = (folder / "a page.png").as_uri(), {"allowed_local_media_path": str(folder)}
    assert read(inside, **options) == read(IMAGE)
    others = "-not.png", "/../allowed-not.png", "/link.png", "/missing.png", ""
    for given, own in (inside, {}), *((folder.as_uri() + end, options) for end in others):
        with pytest.raises(InvalidValue, match="not a file under --allowed-local-media-path"):
            read(given, **own)


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, rest = self.path.split("/", 2)
        self.send_response({"to": 302, "missing": 404}.get(kind, 200))
        self.send_header("Location", rest)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(PNG)
            while kind in ("endless", "slow"):
                self.wfile.write(bytes(1 << 16 if kind == "endless" else 1))
                time.sleep(0.01 * (kind == "slow"))

    def log_message(self, *_):
        pass


@pytest.fixture
def sites():
    """Two servers on this machine. Only the first is allowed, by its host and port."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Site) for _ in range(2)]
    for server in servers:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def test_only_an_allowed_host_is_asked_even_after_a_redirect(sites):
    (allowed, other), fetch = (
        (f"http://{site.host}" for site in sites),
        partial(read, allowed_media_domains=[sites[0].host]),
    )
    assert fetch(f"{allowed}/a/") == fetch(f"{allowed}/to/{allowed}/a/") == read(IMAGE)
    assert read(f"{allowed}/a/", allowed_media_domains=["127.0.0.1"]) == read(IMAGE)
    for refused in f"{other}/a/", f"{allowed}/to/{other}/a/":
        with pytest.raises(InvalidValue, match="add that host to --allowed-media-domains"):
            fetch(refused)
    for refused in f"{allowed}@{sites[1].host}/a/", f"{allowed}/to/ftp://{sites[0].host}/a":
        with pytest.raises(InvalidValue, match="not plain HTTP"):
            fetch(refused)
    asked = len(sites[0].asked)
    with pytest.raises(InvalidValue, match="fetches nothing"):
        read(f"{allowed}/a/")
    assert (len(sites[0].asked), sites[1].asked) == (asked, [])


@pytest.mark.parametrize(
    ("kind", "reason"), [("endless", "over 20 MiB"), ("slow", "takes over"), ("missing", "404")]
)
def test_a_fetch_has_limits(sites, kind, reason, monkeypatch):
    monkeypatch.setattr(addresses, "FETCH_SECONDS", 0.5 if kind == "slow" else 60)
    with pytest.raises(InvalidValue, match=f"Picture 1 of messages .*{reason}"):
        read(f"http://{sites[0].host}/{kind}/", allowed_media_domains=[sites[0].host])


def test_the_fetches_of_one_request_have_a_limit_together(sites, monkeypatch):
    monkeypatch.setattr(reader, "time", SimpleNamespace(monotonic=itertools.count(0, 25).__next__))
    with pytest.raises(InvalidValue, match=r"Picture 3 of messages .* over 60 s"):
        read(*[f"http://{sites[0].host}/a/"] * 9, allowed_media_domains=[sites[0].host])
    assert len(sites[0].asked) == 2


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    file = saved(IMAGE, exif=exif)
    assert read(file) == read(ImageOps.exif_transpose(Image.open(BytesIO(file))))


def test_faults_in_the_exif_are_no_damage():
    turned, text_for_number = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, text_for_number))
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    assert read(saved(IMAGE.transpose(Image.Transpose.ROTATE_90), exif=exif)) == read(IMAGE)
    assert read(saved(IMAGE, exif=b"Exif\0\0nonsense")) == read(IMAGE)


def test_an_array_is_a_picture_as_in_vllm():
    assert read(np.asarray(IMAGE)) == read(IMAGE)
