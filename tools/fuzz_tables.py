"""Fuzz every reader of a table or a list. fuzz_limits.py says how to run it.

What the csv module writes must come back cell for cell. Anything else must be read or refused with
one of the package's errors.
"""

import csv
import io
import json
import math
import unicodedata
from contextlib import suppress

import pytest
from fuzz_limits import bounded_folder, fuzzed
from hypothesis import given, note
from hypothesis import strategies as st
from support.conversion import save

from asyncslice import AsyncSliceError, SliceDataset, convert

PATIENTS = ["007", "p1", "Zoë"]
MISSING = ("", "na", "n/a", "nan", "#n/a", "null")


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study") / "scans"
    for patient in PATIENTS:
        save(folder / f"images/{patient}.nii")
    return folder


@pytest.fixture(scope="module")
def dataset(scans):
    convert(scans, scans.with_name("store.zarr"), workers=0)
    return SliceDataset(scans.with_name("store.zarr"))


# Each reader gives, for each patient, the values of the columns `names`.


def planned_values(source, folder, names, **options):
    cases = convert(source, folder / "new.zarr", dry_run=True, **options).cohort.cases
    return {case.id: [case.attributes[name] for name in names] for case in cases}


def sample_values(dataset, names):
    samples = dataset.with_options(attributes=names)
    return {sample["patient"]: [sample[name] for name in names] for sample in samples}


def read(reader, data, names, scans, dataset):
    with bounded_folder() as folder:
        path = folder / ("list.json" if reader == "datalist" else "table.csv")
        path.write_bytes(data)
        if reader == "attributes":
            return planned_values(scans, folder, names, attributes=path)
        if reader == "slices":
            return sample_values(dataset.with_slice_table(path), names)
        if reader == "points":
            return sample_values(
                dataset.with_options(size=(2, 2, 2)).at(path, space="voxel"), names
            )
        (folder / "images").symlink_to(scans / "images")
        return planned_values(path, folder, names)


def own_columns(reader, patient):
    """The cells that a reader needs in a patient's row."""
    needed = {
        "manifest": {"image": f"images/{patient}.nii"},
        "slices": {"slice": "1"},
        "points": {"x": "1", "y": "2.5", "z": "0"},
    }
    return {"patient": patient} | needed.get(reader, {})


randoms = st.randoms(use_true_random=True)
readers = st.sampled_from(["manifest", "attributes", "slices", "points"])
numbers = st.integers().map(str) | st.floats().map(repr) | st.decimals(places=2).map(str)
# Without control codes and invisible characters, which the reader drops, or a path's dots.
letters = st.characters(categories=["L", "N", "P", "S"], exclude_characters="./\\")
texts = st.text(letters | st.sampled_from(" ,;\t|\"'"), max_size=12)
cell_kinds = [numbers, texts, st.sampled_from(["True", "false", "NA", ""]), numbers | texts]
columns = st.one_of([st.lists(cells, min_size=3, max_size=3) for cells in cell_kinds])
dialects = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "lineterminator": st.sampled_from(["\n", "\r\n", "\r"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


def written(rows, dialect):
    file = io.StringIO(newline="")
    writer = csv.DictWriter(file, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def is_value_of(value, cell):
    cell = unicodedata.normalize("NFC", cell).strip()
    if isinstance(value, str):
        return value == cell
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return cell.lower() in MISSING
    if isinstance(value, bool):
        return cell.lower() == str(value).lower()
    readings = cell.replace(",", "."), cell.translate(dict.fromkeys(b", '"))
    for reading in readings:
        with suppress(ValueError):
            if value == type(value)(reading.replace("\u2212", "-")):
                return True
    return False


@fuzzed
@given(readers, st.lists(columns, min_size=1, max_size=3), dialects, encodings, randoms)
def test_what_the_csv_module_writes(scans, dataset, reader, columns, dialect, encoding, random):
    names = [f"note{number}" for number in range(len(columns))]
    order = [*own_columns(reader, ""), *names]
    random.shuffle(order)
    cells = dict(zip(PATIENTS, zip(*columns, strict=True), strict=True))
    rows = [
        dict.fromkeys(order) | own_columns(reader, patient) | dict(zip(names, own, strict=True))
        for patient, own in cells.items()
    ]
    found = read(reader, written(rows, dialect).encode(encoding), names, scans, dataset)
    assert found.keys() == cells.keys()
    for patient, values in found.items():
        assert all(map(is_value_of, values, cells[patient])), (values, cells[patient])


ODD_TEXTS = [
    *',;\t|"\n\r\0\x1a\ufeff\u2028\xa0./\\~-',
    *("patient", "id", "subject", "slice", "instance_number", "image", "label", "x", *PATIENTS),
    *("1e999", "-1.0e+308", "nan", "inf", "9" * 20, "9" * 5000, "1,234", "\uff11", "²", "true"),
    *("images/p1.nii", "images", "../", "~/", "C:\\", ".nii.gz", ".zarr", ".dcm", "a" * 300),
]
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    2.5,
    1e308,
    math.inf,
    math.nan,
    2**64,
    10**400,
    "\ud800",
    "\ud800.nii",
]
LIST_KEYS = ["image", "label", "id", "subject", "fold", "training", "labels", "modality", ""]


def odd_text(random):
    return "".join(random.choices(ODD_TEXTS, k=random.choice([0, 1, 1, 1, 2, 3])))


def odd_value(random):
    """A value that JSON can hold."""
    size = random.randrange(3)
    match random.randrange(6):
        case 0:
            return [odd_value(random) for _ in range(size)]
        case 1:
            return {random.choice([*LIST_KEYS, "1"]): odd_value(random) for _ in range(size)}
        case 2 | 3:
            return odd_text(random)
    return random.choice(ODD_VALUES)


@fuzzed
@given(readers, dialects, encodings | st.sampled_from(["cp1252", "utf-32-be"]), randoms)
def test_damaged_tables(scans, dataset, reader, dialect, encoding, random):
    rows = [own_columns(reader, patient) | {"note": "1.5"} for patient in PATIENTS]
    for row in random.choices(rows, k=random.randrange(3)):
        row[random.choice(list(row))] = odd_text(random)
    data = bytearray(written(rows, dialect).encode(encoding, "replace"))
    for at in random.sample(range(len(data)), random.choice([0, 0, 1, 2])):
        piece = random.choice([odd_text(random).encode(encoding, "replace"), random.randbytes(2)])
        data[at : at + random.randrange(8)] = piece
    note(data)
    with suppress(AsyncSliceError):
        read(reader, data, [], scans, dataset)


@fuzzed
@given(randoms)
def test_damaged_datalists(scans, dataset, random):
    entries = [{"image": "images/007.nii"}, {"image": "images/p1.nii"}]
    datalist = {"training": entries}
    for changed in random.choices([*entries, datalist], k=random.randint(1, 2)):
        changed[random.choice(LIST_KEYS)] = odd_value(random)
    note(text := json.dumps(datalist))
    with suppress(AsyncSliceError):
        read("datalist", text.encode(), [], scans, dataset)


@fuzzed
@given(st.sampled_from(["voxel", "ras", "lps"]), randoms)
def test_damaged_lists_of_points(dataset, space, random):
    rows = [{"patient": patient, "x": 1, "y": 2, "z": 3} for patient in PATIENTS]
    for row in random.choices(rows, k=random.randint(1, 2)):
        row[random.choice([*row, "note"])] = odd_value(random)
    note(rows)
    with bounded_folder(), suppress(AsyncSliceError):
        list(dataset.with_options(size=(2, 2, 2)).at(rows, space=space))
