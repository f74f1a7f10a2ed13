import unicodedata

import numpy as np
import pytest
from support.conversion import canonical, catalog, record, save, save_all, slices

from asyncslice.conversion import convert
from asyncslice.discovery import discover
from asyncslice.discovery.columns import typed_column
from asyncslice.discovery.table import read_typed_table
from asyncslice.errors import ConversionError

TABLE = """\
patient,image,label,age,weight,site,ward
007,scans/a.nii,scans/a_seg.nii,61,70.5,Zürich,01
José M,scans/é.nii,scans/b_seg.nii,,80,Malmö,12
"""
SAVED = {
    "plain": TABLE.encode(),
    "semicolons": TABLE.replace(",", ";").replace("70.5", "70,5").encode(),
    "tabs": TABLE.replace(",", "\t").encode(),
    "bom": TABLE.encode("utf-8-sig"),
    "utf-16": TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without bom": TABLE.encode("utf-16-be"),
    "windows": TABLE.replace("\n", "\r\n").encode("cp1252"),
    "mac": TABLE.replace("\n", "\r").encode("mac_roman"),
    "decomposed": unicodedata.normalize("NFD", TABLE).encode(),
    "header": TABLE.replace("patient,image,label,age", " Patient ID , IMAGE,Label ,Age").encode(),
    "subject": TABLE.replace("patient", "Subject").encode(),
    "blank rows": TABLE.replace("\n", "\n\n,,,,,,\n").encode(),
    "title": ("Our cohort; by case, 2024,,,,,\nPatient,,,,,,\n\n" + TABLE).encode(),
    "separator line": ("sep=;\n" + TABLE.replace(",", ";")).encode(),
    "invisible": TABLE.replace("José M", "José\xa0M\u200b").encode(),
    "backslashes": TABLE.replace("scans/", ".\\scans\\").encode(),
    "quoted": "\n".join(
        '"' + row.replace(",", '", "') + '"' for row in TABLE.splitlines()
    ).encode(),
    "spare columns": "".join(f",{row},,\n" for row in TABLE.splitlines()).encode(),
}


@pytest.fixture
def manifest(tmp_path):
    save_all(tmp_path, "scans/a.nii scans/a_seg.nii scans/é.nii scans/b_seg.nii")
    return tmp_path / "cohort.csv"


@pytest.mark.parametrize("variant", SAVED)
def test_a_manifest_reads_the_same_however_it_was_saved(manifest, variant):
    manifest.write_bytes(SAVED[variant])
    store = convert(manifest, manifest.parent / "store").store
    assert {entry.id: entry.attributes for entry in catalog(store)} == {
        "007": {"age": 61, "weight": 70.5, "site": "Zürich", "ward": "01"},
        "José M": {"age": None, "weight": 80.0, "site": "Malmö", "ward": "12"},
    }
    assert catalog(store).settings.labels == ["label"]
    expected = canonical(manifest.parent / "scans/é.nii")
    np.testing.assert_array_equal(slices(store, "José M"), expected)


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("cp1251", "Иванов"),
        ("gbk", "王伟"),
        ("cp1252", "Muñoz"),
        ("mac_roman", "José"),
        ("cp1250", "Łęcka"),
        ("cp932", "山田"),
    ],
)
def test_a_code_page_is_read_and_named(tmp_path, page, name):
    save(tmp_path / f"{name}.nii")
    (tmp_path / "list.csv").write_text(f"id;image\n{name};{name}.nii\n", page)
    cohort = discover(tmp_path / "list.csv")
    assert [case.id for case in cohort.cases] == [name]
    assert "was read as" in cohort.notes[0]


@pytest.mark.parametrize("site", ["Søren", "François", "Muñoz", "João", "Hélène"])
def test_a_guessed_code_page_shows_what_it_made_of_a_name(manifest, site):
    manifest.write_text(f"id,image,site\na,scans/a.nii,{site}\nb,scans/a_seg.nii,Leeds\n", "cp1252")
    cohort = discover(manifest)
    assert f"gives {cohort.cases[0].attributes['site']!r}. If that is wrong" in cohort.notes[0]


@pytest.mark.parametrize("page", ["cp1250", "cp1251"])
def test_a_path_that_a_wrong_code_page_garbles_names_the_remedy(tmp_path, page):
    # These bytes are also a Spanish name in cp1252, so no detector can get both right.
    name = "Muñoz".encode("cp1252").decode(page)
    save(tmp_path / f"{name}.nii")
    manifest = tmp_path / "list.csv"
    manifest.write_text(f"id;image\n{name};{name}.nii\n", page)
    with pytest.raises(ConversionError, match="does not exist.*was read as .*save it as UTF-8"):
        discover(manifest)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", "-20"], [1, None, -20]),
        (["1", "2.50", "1.5E+03"], [1.0, 2.5, 1500.0]),
        (["1.000000000000000056e-01", "-56.079999999999998"], [0.1, -56.08]),
        (["0.12345678901234567890123"], None),
        (["1,5", "2,125"], [1.5, 2.125]),
        (["70.5", "1,080.25"], [70.5, 1080.25]),
        (["70,5", "1.080,25", "2 000,5"], [70.5, 1080.25, 2000.5]),
        (["1.234", "5"], [1.234, 5.0]),
        (["NA", "3", "n/a", "#N/A", "NaN"], [None, 3, None, None, None]),
        (["TRUE", "false", "", "NA", "WAHR"], [True, False, None, None, True]),
        (["\uff17\uff10\uff0e\uff15", "\u22121"], [70.5, -1.0]),
        (["true", "maybe"], None),
        (["NA", "EU"], None),
        (["NA"], None),
        (["007", "8"], None),
        (["1,234", "5"], None),
        (["12345678901234567890123"], None),
        (["nan", "inf"], None),
        (["1_000"], None),
        (["12e3"], None),
        (["-"], None),
        (["1.0e999"], None),
    ],
)
def test_a_column_becomes_numbers_only_without_loss(cells, expected):
    assert repr(typed_column(cells)) == repr(expected or cells)


@pytest.mark.parametrize(
    ("weight", "counts", "expected"),
    [
        ("70,5", ["1.045", "61"], ["1.045", "61"]),
        ("70,5", ["1.045", "6.1"], [1.045, 6.1]),
        ("70,5", ["1.045", "6,1"], [1045, 6.1]),
        ("70.5", ["1.045", "61"], [1.045, 61]),
    ],
)
def test_a_point_beside_decimal_commas_may_group_thousands(tmp_path, weight, counts, expected):
    (path := tmp_path / "t.csv").write_text(
        f"id;kg;count\na;{weight};{counts[0]}\nb;80;{counts[1]}"
    )
    table = read_typed_table(path)
    assert table.columns == {"kg": [70.5, 80], "count": expected}
    assert ("stays text, since '1.045'" in str(table.warnings)) == (expected == counts)


def test_a_comma_in_a_columns_name_is_not_the_delimiter(tmp_path):
    (path := tmp_path / "t.csv").write_text("Weight, kg;ID\n70,5;a\n80,5;b\n")
    table = read_typed_table(path)
    assert (table.patients, table.columns) == (["a", "b"], {"weight,_kg": [70.5, 80.5]})


def test_a_long_table_with_its_own_id_column_and_size_limit(tmp_path):
    rows = [f"1.3.6.{row // 700:060},{row / 8},{row % 2}" for row in range(20_000)]
    (path := tmp_path / "t.csv").write_text("\r\n".join(["SeriesUID,coordX,class", *rows]))
    table = read_typed_table(path, id_column="seriesuid")
    assert table.lines == list(range(2, 20_002))
    assert table.patients == [row.partition(",")[0] for row in rows]
    assert table.columns == {"coordx": list(np.arange(20_000) / 8), "class": [0, 1] * 10_000}
    with pytest.raises(ConversionError, match="limit of 1 MiB"):
        read_typed_table(path, 2**20, "seriesuid")
    with pytest.raises(ConversionError, match="column named 'uid'"):
        read_typed_table(path, id_column="uid")


def test_any_id_stays_text_and_inside_the_store(tmp_path):
    ids = ["..", "../out", "/abs", "a/b", "a\\b", "a b", "é", "P1", "p1", "CON", "nul.x", "x."]
    ids += ["zarr.json", "Catalog.jsonl", ".lock", "__x", "a:b*?", "long" * 100, "plain-1.2"]
    for number in range(len(ids)):
        save(tmp_path / f"in/{number}.nii")
    rows = [f"{name},{number}.nii" for number, name in enumerate(ids)]
    (tmp_path / "in/list.csv").write_text("\n".join(["case,image", *rows]), "utf-8")
    store = convert(tmp_path / "in/list.csv", tmp_path / "deep/store").store

    assert catalog(store).patients == sorted(ids)
    assert [path.name for path in store.parent.iterdir()] == ["store"]
    folders = {name: record(store, name).folder for name in ids}
    assert {name for name in ids if folders[name] == name} == {"p1", "plain-1.2"}
    assert len({folder.lower() for folder in folders.values()}) == len(ids)
    for number, name in enumerate(ids):
        np.testing.assert_array_equal(slices(store, name), canonical(tmp_path / f"in/{number}.nii"))
    assert convert(tmp_path / "in/list.csv", store).converted == []


def test_columns_of_one_name_are_channels(manifest):
    manifest.write_text("id,image,image,mask\nx,scans/é.nii,scans/a.nii,scans/a_seg.nii", "utf-8")
    cohort = discover(manifest)
    assert [file[-5:] for file in cohort.cases[0].fields["image"].files] == ["é.nii", "a.nii"]
    assert cohort.labels == ["mask"]


def test_a_column_of_numbers_that_stays_text_is_mentioned(manifest):
    manifest.write_text(TABLE.replace(",80,", ",about 80,"), "utf-8")
    (note,) = discover(manifest).warnings
    assert "'weight'" in note and "'about 80'" in note


def test_changed_attributes_need_no_conversion(manifest):
    manifest.write_text(TABLE, "utf-8")
    store = convert(manifest, manifest.parent / "store").store
    manifest.write_text(TABLE.replace("61", "62"), "utf-8")
    assert convert(manifest, store).converted == []
    assert record(store, "007").attributes["age"] == 62


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        ("name,image\na,scans/a.nii", "no header row.*'name,image'"),
        ("id,image\n", "lists no scans"),
        ("id,image\na,scans/gone.nii", r"line 2, column 'image': .*gone\.nii does not exist"),
        ("id,image\na,C:\\data\\a.nii", "relative to the list"),
        ("id,image\na,scans/a.nii\nb,", "line 3, column 'image': the path is missing"),
        ("id,image\na,scans/a.nii\n\na,scans/a_seg.nii", "Duplicate id on lines 2, 4"),
        ("id,image\n,scans/a.nii", "line 2, has paths but no patient id"),
        ("id,image\nDoe, J,scans/a.nii", "line 2, has 3 cells"),
        ("id,image,x,x\na,scans/a.nii,1,2", "two columns named 'x'"),
        ('id,image,note\na,scans/a.nii,"open\nb,scans/a_seg.nii,x\n', "unclosed quote"),
    ],
)
def test_a_faulty_manifest_is_explained(manifest, text, message):
    manifest.write_text(text)
    with pytest.raises(ConversionError, match=message):
        discover(manifest)
