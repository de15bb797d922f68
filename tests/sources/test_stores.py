"""The sources that are read by ranges, in an object store."""

import pytest

import arrowpack as ap
from tests.helpers import SMALL
from tests.remedies.advice import write
from tests.sources.ids.documents import DOCUMENTS, MARKER, rows_of
from tests.sources.test_separated import documents
from tests.storage.s3 import WEED, Server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not WEED, reason="needs SeaweedFS's weed")]


@pytest.fixture
def s3(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


def test_packs_ids_and_text_in_a_store(s3, tmp_path):
    out = tmp_path / "out"
    rows = {"input_ids": DOCUMENTS}
    source = write(tmp_path / "rows.parquet", DOCUMENTS)
    ap.pack_files(source, s3.uri("packed"), 8192, "sequential", **SMALL)
    assert rows_of(s3.uri("packed"), out) == rows

    ap.export(s3.uri("packed"), s3.uri("ids/web"), "megatron", eod=MARKER, seed=None)
    assert rows_of(s3.uri("ids"), out) == rows
    assert rows_of(s3.uri("ids/web"), out) == rows

    s3.client.delete_file("bucket/ids/web.idx")
    assert rows_of(s3.uri("ids"), out, eos=MARKER, dtype="uint16") == rows

    with s3.client.open_output_stream("bucket/a.txt") as file:
        file.write("".join(f"{number}\r\n" for number in range(100)).encode())
    assert documents(s3.uri("a.txt"), "\n", 40) == list(map(str, range(100)))
