from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import InputError
from pipeline.labels import parse_label
from pipeline.layouts import find_clips, group_by_machine, match_machines, parse_path
from pipeline.training_data import find_sources


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def list_training_files(*roots):
    """Return the names of the files that each machine would be trained on."""
    machines = find_sources(roots, None, ()).by_machine
    return {name: [item.source.name for item in items] for name, items in machines.items()}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("fan/train/normal_id_02_00000001", ("fan/id_02", "train", 0, "", 2020)),
        ("fan/test/id_01_00000001", ("fan/id_01", "test", None, "", 2020)),
        (
            "fan/target_test/section_00_target_test_anomaly_0001",
            ("fan/section_00", "test", 1, "target", 2021),
        ),
        (
            "fan/source_test/section_03_source_test_0001",
            ("fan/section_03", "test", None, "source", 2021),
        ),
        (
            "fan/train/section_01_source_train_normal_0001_id_07_anomaly_1.5",
            ("fan/section_01", "train", 0, "source", 2022),
        ),
        ("ToyCar/test/section_04_0001", ("ToyCar/section_04", "test", None, "", 2022)),
        ("fan/test/section_04_test_0001", ("fan/section_04", "test", None, "", 2022)),
        (
            "fan/supplemental/section_00_0001_noise",
            ("fan/section_00", "supplemental", None, "", 2022),
        ),
        ("6_dB/fan/id_00/abnormal/00000001", ("fan/id_00", "", 1, "", 2020)),
        ("Насос 1/TEST/Normal/take 1", ("Насос 1", "test", 0, "", 2020)),
        ("anomaly/test/work/pump/take", ("pump", "", None, "", 2020)),
        ("anomaly_detection/take", ("anomaly_detection", "", None, "", 2020)),
        ("pump/Abnormal-3", ("pump", "", 1, "", 2020)),
    ],
)
def test_parse_path_reads_each_layout(path, expected):
    clip = parse_path(Path(f"/data/{path}.wav"))
    assert (clip.get_machine_name(), clip.split, clip.label, clip.domain, clip.year) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("not_normal_01", 1), ("NotOK", 1), ("non-defective", 0), ("fault free", 0), ("異常", 1)]
    + [("pump_no_3_normal", 0), ("bearing", None), ("default", None), ("normalised", None)],
)
def test_parse_label_reads_words_and_negations(name, expected):
    assert parse_label(name) == expected


@pytest.mark.parametrize(
    ("normal_directory", "anomalous_directory"),
    [
        ("fan/OK", "fan/NG"),
        ("fan/good", "fan/bad"),
        ("fan/normal", "fan/defect"),
        ("fan_good", "fan_broken"),
        ("fan/normal_data", "fan/anomaly_data"),
        ("fan/Normal Sounds", "fan/Abnormal Sounds"),
        ("fan/0.normal", "fan/1.abnormal"),
        ("fan/NormalSound_IND", "fan/AnomalousSound_IND"),
        ("fan/normal", "fan/anomalies"),
        ("fan/normal", "fan/abnormal/bearing"),
        ("normal/fan", "abnormal/fan"),
        ("fan", "fan/faults/2026-03-01"),
    ],
)
def test_find_sources_leaves_out_anomalous_directories(
    tmp_path, normal_directory, anomalous_directory
):
    create_files(tmp_path, f"{normal_directory}/a.wav", f"{anomalous_directory}/b.wav")
    assert list_training_files(tmp_path) == {"fan": ["a.wav"]}
    roots = (tmp_path / normal_directory, tmp_path / anomalous_directory)
    assert list_training_files(*roots) == {"fan": ["a.wav"]}


def test_find_sources_refuses_an_unknown_name_beside_a_normal_one(tmp_path):
    create_files(tmp_path, "fan/normal/a.wav", "fan/worn/b.wav")
    with pytest.raises(InputError, match="worn_normal or worn_faulty"):
        list_training_files(tmp_path)
    (tmp_path / "fan/worn").rename(tmp_path / "fan/worn_faulty")
    assert list_training_files(tmp_path) == {"fan": ["a.wav"]}


@pytest.mark.parametrize(
    "date",
    ["20260311", "2026-03-11", "2026/03/11", "11.03.2026", "2026-03-11T08-30-00", "2026-03"]
    + ["20260311_083000", "11 March 2026", "2026-03-11/14", "08h30", "day_3", "Monday"],
)
def test_find_sources_joins_dated_directories(tmp_path, date):
    create_files(tmp_path, f"fan/{date}/a.wav", f"{date}/pump/b.wav")
    assert list_training_files(tmp_path) == {"fan": ["a.wav"], "pump": ["b.wav"]}


@pytest.mark.parametrize("name", ["2019", "12", "20481234", "mixer", "decanter 2", "1-2"])
def test_find_sources_keeps_machine_names_that_resemble_dates(tmp_path, name):
    assert list_training_files(create_files(tmp_path, f"{name}/a.wav")) == {name: ["a.wav"]}


@pytest.mark.parametrize(
    "content",
    [
        "file,label\n00.wav,0\n01.wav,1\n",
        "\ufeffFile Name;Comment;Label\r\n00.wav;;OK\r\n01.WAV;loud, rough;NG\r\n;;\r\n",
        "path\tis_anomaly\nfan\\00.wav\tFALSE\nfan\\01.wav\tTRUE\n",
        "0,normal\n1,anomaly\n",
    ],
)
def test_find_sources_reads_labels_as_spreadsheets_save_them(tmp_path, content):
    create_files(tmp_path, "fan/00.wav", "fan/01.wav", "pump/01.wav")
    (tmp_path / "fan/labels.csv").write_bytes(content.encode())
    (tmp_path / "fan/attributes_00.csv").write_text("file_name,d1p,d1v\nfan/00.wav,vel,1\n")
    assert list_training_files(tmp_path / "fan") == {"fan": ["00.wav"]}


@pytest.mark.parametrize(
    "content", [b"file,label\n00.wav,worn\n", "file,label\n00.wav,1\n".encode("utf-16"), b"a,b\n"]
)
def test_find_sources_refuses_labels_that_it_cannot_read(tmp_path, content):
    (create_files(tmp_path, "00.wav") / "labels.csv").write_bytes(content)
    with pytest.raises(InputError, match="save it as CSV UTF-8"):
        list_training_files(tmp_path)


SPECIAL_NAMES = ["test", "normal", "id_00", "section_00_0000", "..", "anomaly_id_02_00000000"]
NAMES = st.sampled_from(SPECIAL_NAMES) | st.text(
    st.characters(exclude_characters="/\0"), min_size=1, max_size=12
)


@given(st.lists(st.lists(NAMES, min_size=1, max_size=4), min_size=1, max_size=5))
def test_match_machines_finds_each_group_again(paths):
    machines = group_by_machine([parse_path(Path("/", *parts, "x.wav")) for parts in paths])
    for name, clips in machines.items():
        assert len({(clip.machine_directory, clip.unit) for clip in clips}) == 1
        assert name in match_machines(clips[0], machines)[0]


def test_find_clips_skips_hidden_files_links_and_repeats(tmp_path):
    create_files(tmp_path, "pump/a10.wav", "pump/a9.WAV", "pump/._a.wav", "notes.txt", "pump/b.xyz")
    (tmp_path / "pump/loop").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to(tmp_path / "pump")
    clips, unrecognised_files = find_clips([tmp_path, tmp_path / "pump/a10.wav"])
    assert [clip.path for clip in clips] == [tmp_path / "pump/a9.WAV", tmp_path / "pump/a10.wav"]
    assert [path.name for path in unrecognised_files] == ["b.xyz"]


def test_group_by_machine_separates_colliding_names_and_joins_splits(tmp_path):
    create_files(
        tmp_path, "north/pump/a.wav", "south/pump/a.wav", "train/fan/a.wav", "test/fan/a.wav"
    )
    machines = group_by_machine(find_clips([tmp_path])[0])
    assert list(machines) == ["fan", "north/pump", "south/pump"]
    assert [clip.split for clip in machines["fan"]] == ["test", "train"]


def test_find_clips_gives_each_test_clip_once(tmp_path):
    name = "section_00_source_test_normal_0000.wav"
    create_files(
        tmp_path / "fan", f"source_test/{name}", f"test/{name}", "test_rename/x.wav", "train/a.wav"
    )
    clips, _ = find_clips([tmp_path], test_only=True)
    assert [clip.path.parent.name for clip in clips] == ["source_test"]
    assert len(find_clips([tmp_path / "fan/train"], test_only=True)[0]) == 1


def test_find_clips_splits_raw_mimii_as_its_baseline_does(tmp_path):
    for label, count in (("abnormal", 2), ("normal", 5)):
        create_files(tmp_path / "fan/id_00" / label, *(f"{index:08}.wav" for index in range(count)))
    assert [clip.split for clip in find_clips([tmp_path])[0]] == ["test"] * 4 + ["train"] * 3


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("mill/a.wav", (["Mill"], True)),
        ("fan/a.wav", (["fan/id_00", "fan/id_02"], False)),
        ("normal_id_00_00000000.wav", (["fan/id_00", "pump/id_00"], False)),
        ("valve/test/normal_id_00_00000000.wav", ([], False)),
    ],
)
def test_match_machines_names_narrows_or_rejects(path, expected):
    known = ["fan/id_00", "fan/id_02", "pump/id_00", "Mill"]
    assert match_machines(parse_path(Path("/x", path)), known) == expected
