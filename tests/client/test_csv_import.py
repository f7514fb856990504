import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeward import BadInput
from edgeward.cameras.results import file_stem
from edgeward.cameras.settings import parse_line, parse_zone
from edgeward.csv_import import read_camera_list
from edgeward_protocol.source_urls import redact_url
from edgeward_system.redaction import redact

HEADER = "device,workload,url"


def read(tmp_path, text):
    (tmp_path / "cameras.csv").write_bytes(text.encode())
    return read_camera_list(tmp_path / "cameras.csv")


@pytest.mark.parametrize(
    "text",
    [
        'device,workload,url,threshold,loop\ngate-1,people,"rtsp://u:a,b;c@h/1",0.5,yes',
        "\ufeffsep=;\r\nOur cameras;;\r\n\r\nDevice; Workload ;URL;Threshold;Loop;;\r\n;;;\r\n"
        'gate-1 ;people;"rtsp://u:a,b;c@h/1";0,5;TRUE;;\r\n\r\n',
        "notes\tloop\turl\tselector\tworkload\tthreshold\nby the door\t1\trtsp://u:a,b;c@h/1\tgate-1\tpeople\t50%\n",
        "device|workload|url|threshold|loop\ngate-1|people|rtsp://u:a,b;c@h/1|5E-01|on",
    ],
)
def test_sheet_as_spreadsheets_save_it(tmp_path, text):
    [row] = read(tmp_path, text)
    assert (row.selector, row.workload, row.url) == ("gate-1", "people", "rtsp://u:a,b;c@h/1")
    assert (row.settings.threshold, row.settings.loop) == (0.5, True)


def test_sheet_with_credentials_in_columns_and_a_path_beside_it(tmp_path):
    (tmp_path / "a.mp4").touch()
    camera, video = read(tmp_path, f"{HEADER},user,password,name\na,w,rtsp://h/1,admin,p@%41 #,Front door\na,w,a.mp4")
    assert camera.name == "Front-door"
    assert (camera.url, video.url) == ("rtsp://admin:p%40%2541%20%23@h/1", str(tmp_path.resolve() / "a.mp4"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,w,rtsp://u:hush@h/1", "no column device, workload, url"),
        (HEADER, "no camera"),
        (f"{HEADER},treshold\na,w,/v,1", 'did you mean "threshold"'),
        (f"{HEADER},url\na,w,/v,/w", 'two columns "url"'),
        (f"{HEADER}\n\na,w,rtsp://u:hush,hush@h/1", "line 3: it has more cells"),
        (f"{HEADER},name\na,w,rtsp://u:hush,hush@h/1", "put quotes around the URL"),
        (f"{HEADER}\na,rtsp://u:hush@h/1,w", "out of order"),
        (f"{HEADER}\na,,/v", '"workload" is empty'),
        (f"{HEADER},threshold\na,w,/v,50", "threshold: .* 40%"),
        (f'{HEADER},max fps\na,w,/v,"1,000"', "not a plain number"),
        (f'{HEADER},zones\na,w,/v,"door=0,0,640,480"', "--pixels"),
        (f'{HEADER},region\na,w,/v,"0,0,640,480"', "--pixels"),
        (f'{HEADER},region\na,w,/v,"0,0,1"', "X,Y,X,Y.* or zones"),
        (f"{HEADER},tiles\na,w,/v,4", "tiles: .* as in 3x2"),
        (f"{HEADER},tiles\na,w,/v,640x640", "between 1 and 6"),
        (f"{HEADER},detect_every\na,w,/v,2.5", "whole number of frames from 1 to 30"),
    ],
)
def test_bad_sheet_names_its_fault_and_no_password(tmp_path, text, message):
    with pytest.raises(BadInput, match=message) as refusal:
        read(tmp_path, text)
    assert "hush" not in str(refusal.value)


@given(st.text("a=:,.%01 ()-", max_size=24))
def test_any_shape_is_read_or_refused(text):
    for parse in (parse_zone, parse_line):
        try:
            shape = parse("a=0,0," + text)
        except BadInput:
            continue
        assert all(0 <= value <= 1 for point in getattr(shape, "points", None) or [shape.end] for value in point)


@given(st.text("@:/%# ?=ZQ", min_size=1, max_size=12))
def test_no_part_of_a_password_survives_redaction(password):
    for pattern in ("rtsp://admin:{}@10.0.0.5:554/live", "rtsp://10.0.0.5:554/live?user=admin&password={}&ch=1"):
        url, hidden = pattern.format(password), pattern.format("***")
        assert redact_url(url) == hidden
        assert redact(f"cannot open {url}: refused") == redact(f"cannot open {hidden}: refused")
        assert redact(f"cannot open {hidden}: refused") == f"cannot open {hidden}: refused"


def test_name_of_a_device_cannot_lead_out_of_the_folder():
    assert file_stem("../a b", "camera") == "%2E.%2Fa%20b_camera"


@pytest.mark.parametrize(("cell", "sent"), [('" pw "', "%20pw%20"), (" pw ", "pw"), ('"a""b "', "a%22b%20")])
def test_password_in_quotes_keeps_its_spaces(tmp_path, cell, sent):
    [row] = read(tmp_path, f"{HEADER},user,password,name\na,w,rtsp://h/1,admin,{cell},door")
    assert row.url == f"rtsp://admin:{sent}@h/1"


def test_motion_of_1_is_refused_as_ambiguous(tmp_path):
    with pytest.raises(BadInput, match=r"line 2: motion: .* did you mean 1%\?"):
        read(tmp_path, f"{HEADER},motion\na,w,/v,1")
    assert [row.settings.motion for row in read(tmp_path, f"{HEADER},motion\na,w,/v,1%\na,w,/w,0.02")] == [0.01, 0.02]


def test_too_many_zones_name_the_limit(tmp_path):
    zones = ";".join(f"z{number}=0,0,1,1" for number in range(33))
    with pytest.raises(BadInput, match="line 2: it has 33 zones: the limit is 32 zones"):
        read(tmp_path, f'{HEADER},zones\na,w,/v,"{zones}"')


@pytest.mark.parametrize(
    "cells",
    [
        '3,"0.25,0,0.75,0.5",,3x2',
        '3.0,"(1440, 540), (480, 0)",1920\N{MULTIPLICATION SIGN}1080,3 \N{MULTIPLICATION SIGN} 2',
        '"3,00",25% 0% 75% 50%,,3X2',
    ],
)
def test_sheet_with_a_region_tiles_and_a_sub_stream(tmp_path, cells):
    header = f"{HEADER},Substream,Detect every,region,pixels,tiles"
    [row] = read(tmp_path, f"{header}\na,w,rtsp://h/1,rtsp://u:p@h/2,{cells}")
    assert (row.settings.detect_every, row.settings.tiles, row.settings.sub_stream) == (3, (3, 2), "rtsp://u:p@h/2")
    assert row.settings.region == (0.25, 0, 0.75, 0.5)
