"""Traces as they are published, and as spreadsheets save them."""

import gzip

import pytest

from kvrelay.cli.trace_file import read_trace_file
from kvrelay.errors import SetupError
from kvrelay.replay import trace
from kvrelay.replay.trace import Arrival, sped_up, write_trace

HEADING = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CSV = HEADING + "2023-11-16 18:17:03.5,480,10\n2023-11-16 18:17:05.0000000,3,1\n"
ARRIVALS = [Arrival(0, 480, 10), Arrival(1.5, 3, 1)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CSV.encode()),
        ("a.csv", CSV.replace(",", ";").replace("\n", "\r\n;;\r\n").encode("utf-8-sig")),
        ("a.txt", b'"id", GeneratedTokens ,contexttokens,Timestamp\nb,1,3,9\na,"10", 480,7.5'),
        ("a.csv", CSV.replace("480,10", "4.8E+02,10.0").encode()),
        ("a.CSV.GZ", gzip.compress(CSV.encode())),
        ("a.jsonl", write_trace(ARRIVALS)),
    ],
    ids=[
        "as published",
        "from a spreadsheet",
        "typed",
        "as floats",
        "compressed",
        "from a gateway",
    ],
)
def test_every_form_gives_the_same_arrivals(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert sped_up(read_trace_file(tmp_path / name), 1) == ARRIVALS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "has no request"),
        (HEADING.encode(), "has no request"),
        (b"time,in,out\n1,2,3", "CSV heading with TIMESTAMP"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (f"{HEADING}\n01/02/2024 10:00,5,5".encode(), "line 3: '01/02/2024 10:00' is neither"),
        (f"{HEADING}1,4.000,5".encode(), "line 2: '4.000' is no count"),
        (f"{HEADING}1,4,808,5".encode(), "line 2: it has more cells than the heading"),
        (f"{HEADING}nan,4,5".encode(), "line 2: 'nan' is neither"),
        (b'{"timestamp": 0, "input_length": -1, "output_length": 1}', "line 1: .*input_length"),
        ((HEADING + "1,2,3\n" * 4).encode(), "over 3 requests"),
    ],
)
def test_file_that_cannot_be_read_names_the_cause(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(trace, "MAX_ARRIVALS", 3)
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(SetupError, match=cause):
        read_trace_file(tmp_path / "a.csv")
