import glob
import hashlib
import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import torchstress as ts
from tests.support.loopback import kept, serving
from torchstress.loading.download import download

FILE = random.Random(0).randbytes(3 * 2**20)
MD5 = hashlib.md5(FILE).hexdigest()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_a_cut_download_goes_on_where_it_stopped(tmp_path):
    sent, headers, target = [FILE[: 2**21]], [], tmp_path / "deep" / "file"
    with serving(lambda _: (200, sent[-1], len(FILE)), headers, ranges=True) as (url, _):
        with pytest.raises(ts.InputError, match=r"cut short.* resume"):
            download(url, target, md5=MD5)
        assert not target.exists()
        sent.append(FILE)
        assert download(url, target, md5=MD5).read_bytes() == FILE
    assert headers[-1]["Range"] == f"bytes={2**21}-"
    assert {request["User-Agent"] for request in headers} == {f"torchstress/{ts.__version__}"}
    assert kept(tmp_path) == [target]


def test_where_a_server_cannot_resume_the_error_says_what_to_delete(tmp_path):
    sent = [FILE[: 2**21]]
    with serving(lambda _: (200, sent[-1], len(FILE))) as (url, _):
        for _ in range(2):
            with pytest.raises(ts.InputError, match="to start afresh") as caught:
                download(url, tmp_path / "file", md5=MD5)
            sent.append(FILE)
        (part,) = glob.glob(re.search(r"delete (.+) to start", str(caught.value))[1])
        os.remove(part)
        assert download(url, tmp_path / "file", md5=MD5).read_bytes() == FILE


def test_without_the_extra_only_a_new_download_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gdown", None)
    with serving(lambda _: (200, FILE, len(FILE))) as (url, requested):
        with pytest.raises(ts.MissingExtraError, match="'download' extra"):
            download(url, tmp_path / "file", md5=MD5)
        (tmp_path / "file").write_bytes(FILE)
        assert download(url, tmp_path / "file", md5=MD5) == tmp_path / "file"
    assert not requested


def test_a_file_that_changed_between_two_tries_is_not_spliced(tmp_path):
    sent = [bytes(2**20)]
    with serving(lambda _: (200, sent[-1], len(FILE)), ranges=True) as (url, _):
        for message in ("cut short", "another file"):
            with pytest.raises(ts.InputError, match=message):
                download(url, tmp_path / "file", md5=MD5)
            sent.append(FILE)
        assert download(url, tmp_path / "file", md5=MD5).read_bytes() == FILE


def test_the_quota_page_of_google_drive_says_to_wait(tmp_path):
    page = b"<!DOCTYPE html><html><head><title>Google Drive - Quota exceeded</title></head></html>"
    with serving(lambda _: (200, page, len(page))) as (url, _), pytest.raises(ts.InputError, match="Wait up to a day"):
        download(url, tmp_path / "file")
    assert not kept(tmp_path)


def test_ranks_that_want_one_file_fetch_it_once(tmp_path):
    with serving(lambda _: (200, FILE, len(FILE))) as (url, requested), ThreadPoolExecutor(3) as pool:
        files = list(pool.map(lambda _: download(url, tmp_path / "file", md5=MD5), range(3)))
    assert (len(requested), files[0].read_bytes()) == (1, FILE)
