"""Reports and tuning tables as users save or spoil them, and folders as users spell them."""

import json
from pathlib import Path

import pytest
from helpers import add_rms, row_inputs, trace

from fused_norm import Report, Site
from fused_norm.kernels.cache import cache_dir
from fused_norm.tuning import table
from fused_norm.tuning.table import Entry, Table

SITE = dict(kind="rms_norm", fused=True, absorbed=["add"], reason=None, module="café", source="model.py:1")
ENTRY = dict(site="RowSpec(width=8)", rows=64, config=[8, 32], microseconds=3.5, stock_microseconds=4)


def stored(**lists):
    return json.dumps({"format_version": 1} | lists, indent=1, ensure_ascii=False)


@pytest.fixture
def table_path():
    table.folder().mkdir()
    return Table("gpu").path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_windows_saves_them(tmp_path, table_path, encoding):
    (path := tmp_path / "report.json").write_text(stored(sites=[SITE]), encoding=encoding, newline="\r\n")
    assert Report.from_json(path.read_bytes()) == Report([Site(**SITE | {"absorbed": {"add"}})])
    table_path.write_text(stored(entries=[ENTRY]), encoding=encoding, newline="\r\n")
    assert list(Table("gpu").entries.values()) == [Entry("RowSpec(width=8)", 64, (8, 32), 3.5, 4)]


def test_every_kind_of_entry_that_version_1_has(table_path):
    lost, plain = ENTRY | dict(rows=1, config=None, microseconds=None), ENTRY | dict(rows=2, config=[])
    table_path.write_text(stored(gpu="gpu", entries=[lost, plain, ENTRY]))
    found = [(entry.rows, entry.config, entry.microseconds) for entry in Table("gpu").entries.values()]
    assert found == [(1, None, None), (2, (), 3.5), (64, (8, 32), 3.5)]


def test_a_report_whose_text_kept_its_bom():
    assert Report.from_json("\ufeff" + stored(sites=[SITE])).sites[0].module == "café"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"sites"', "not JSON: Expecting ':' delimiter: line 2"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ("[]", "no format_version"),
        ('{"format_version": "1"}', 'version 1, not "1"'),
        (stored(entries=[ENTRY]), "no list of sites"),
        (stored(sites=[SITE, 3]), "sites[1] must be an object, not 3"),
        (stored(sites=[{"kind": "rms_norm"}]), "sites[0] has no fused"),
        (stored(sites=[SITE | {"fused": "false"}]), 'sites[0].fused must be true or false, not "false"'),
        (stored(sites=[SITE | {"absorbed": "add"}]), "sites[0].absorbed must be a list"),
        (stored(sites=[SITE | {"module": None}]), "sites[0].module must be text, not null"),
        (stored(sites=[SITE | {"note\x1b": 1}]), r'unknown field "note\u001b"'),
    ],
)
def test_a_malformed_report(text, cause):
    with pytest.raises(ValueError, match="cannot read the report") as error:
        Report.from_json(text)
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (dict(rows="64"), 'entries[0].rows must be a whole number above 0, not "64"'),
        (dict(rows=float("inf")), "entries[0].rows must be"),
        (dict(config="832"), "entries[0].config must be a list"),
        (dict(config=[8.5]), "entries[0].config must be a list of whole numbers"),
        (dict(microseconds=float("nan")), "entries[0].microseconds must be a number"),
        (dict(microseconds=None), "has a config but no microseconds"),
        (dict(stock_microseconds=10**400), "entries[0].stock_microseconds must be a number"),
    ],
)
def test_a_malformed_table_warns_once(table_path, caplog, fields, cause):
    table_path.write_text(stored(entries=[ENTRY | fields]))
    assert not Table("gpu").is_readable and not Table("gpu").entries
    (message,) = caplog.messages
    assert cause in message


def test_a_table_that_cannot_be_opened(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(table, "folder", lambda: tmp_path / "\x1b[2J")
    Table("gpu").path.mkdir(parents=True)
    assert not Table("gpu").is_readable
    assert r"\x1b[2J/gpu.json is ignored (Is a directory)" in caplog.messages[0]


def test_a_printed_report_spells_out_control_characters():
    site = Site(**SITE | dict(absorbed=set(), module="a\nb", source="\x1b[2J.py:1", reason="\x9b"))
    _, place, _, reason = str(Report([site])).splitlines()
    assert (place, reason) == (r"1 x a\nb (rms_norm, \x1b[2J.py:1)", r"    why no more: \x9b")


@pytest.mark.parametrize(("variable", "folder"), [("FUSED_NORM_CACHE_DIR", "k"), ("XDG_CACHE_HOME", "k/fused_norm")])
def test_a_tilde_in_the_cache_folder(monkeypatch, variable, folder):
    monkeypatch.delenv("FUSED_NORM_CACHE_DIR")
    monkeypatch.setenv(variable, "~/k")
    assert cache_dir() == Path.home() / folder


def test_a_tilde_in_the_dump_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    trace(add_rms, *row_inputs(8, 64), dump_dir="~/dumps")
    assert (tmp_path / "dumps" / "graph_0" / "report.json").is_file()
