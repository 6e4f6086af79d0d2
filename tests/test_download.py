import io
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from support import command, extract

import vqa


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        body = self.server.files.get(self.path[1:], b"")[start:]
        self.send_response(404 if not body else 206 if start else 200)
        if self.command in self.server.gives_length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body, start

    def do_GET(self):
        body, start = self.do_HEAD()
        self.server.requests.append((self.path[1:], start))
        self.wfile.write(body[: self.server.cut_at][: max(0, self.server.ends_at - start)])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(data):
    coco = data / "coco"
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.cut_at = {}, [], None
        server.ends_at, server.gives_length = 10**9, ("HEAD", "GET")
        for archive, pattern in [
            ("v2_Questions_Val_mscoco", "v2_O*val*"),
            ("v2_Annotations_Val_mscoco", "v2_m*val*"),
            ("val2014", "val2014/*"),
        ]:
            files = {file.relative_to(coco).as_posix(): file.read_bytes() for file in coco.glob(pattern)}
            padding = {"padding": np.random.default_rng(0).bytes(300_000)} if archive == "val2014" else {}
            server.files[f"{archive}.zip"] = zipped(files | padding)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_broken_download_resumes_and_leaves_a_folder_that_extract_reads(server):
    arguments = ["download", "vqa2", "coco", "--split=val", "--mirror", server.url, "--yes"]
    server.ends_at = 200_000
    message = command(*arguments, status=1).stderr
    assert "0.3 MB  to download" in message and "again to resume" in message
    server.ends_at, server.requests = 10**9, []
    command(*arguments)
    ((name, start),) = server.requests
    assert name == "val2014.zip" and start > 100_000
    result = extract("coco", "s")
    assert (result["images"], result["datasets"]) == (16, ["vqa2"])


def test_nothing_is_fetched_before_the_user_agrees(server):
    def decline():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        vqa.download("vqa2", "coco", ["val"], mirror=server.url, confirm=decline)
    assert not server.requests


def test_an_archive_cannot_write_outside_the_folder(server):
    server.files["val2014.zip"] = zipped({"../escaped": b"x"})
    with pytest.raises(vqa.VqaError, match="outside the folder"):
        vqa.download("vqa2", "coco", ["val"], mirror=server.url)
    assert not list(Path().rglob("escaped"))


def test_a_missing_archive_says_what_to_fetch(server):
    with pytest.raises(vqa.VqaError, match=r"(?s)--mirror.*/Questions_Test_mscoco\.zip"):
        vqa.download("vqa1", "coco", ["test"], mirror=server.url)


@pytest.mark.parametrize("gives_length", [("HEAD", "GET"), ("HEAD",), ()])
def test_a_download_that_is_cut_short_goes_on_by_itself(server, gives_length):
    server.cut_at, server.gives_length = 100_000, gives_length
    vqa.download("vqa2", "coco", "val", mirror=server.url)
    assert Path("coco/padding").read_bytes() == np.random.default_rng(0).bytes(300_000)
    starts = [start for name, start in server.requests if name == "val2014.zip"]
    assert starts == sorted(set(starts)) and len(starts) > 2


def test_a_rerun_restores_what_is_gone_and_keeps_what_was_edited(server, capsys):
    def download():
        return vqa.download("vqa2", "coco", ["val"], mirror=server.url)["downloaded"]

    assert len(download()) == 3 and download() == []
    shutil.rmtree("coco/val2014")
    Path("coco/padding").write_text("mine")
    assert download() == ["val2014.zip"] and download() == []
    assert len(list(Path("coco/val2014").iterdir())) == 16
    assert Path("coco/padding").read_text() == "mine" and "Kept your own padding" in capsys.readouterr().err
