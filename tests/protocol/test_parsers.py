import math
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeward_protocol.addresses import join_address, split_address
from edgeward_protocol.errors import BadInput
from edgeward_protocol.histogram import Histogram, bucket_of
from edgeward_protocol.mqtt import topics
from edgeward_protocol.quantities import parse_duration, parse_share, parse_size
from edgeward_protocol.serving.calls import Infer
from edgeward_protocol.serving.frames import pack_frame, unpack_frame
from edgeward_protocol.tokens import Token, parse_token
from edgeward_protocol.wire import decode, encode

TOKEN = Token(role="join", fleet="fleet", api=("[::1]:8443",), root="ab" * 32, trust_version=1, secret="secret")


def test_quantities_as_people_write_them():
    assert [parse_duration(text) for text in ("90", " 10M", "1h 30m", "250ms")] == [90, 600, 5400, 0.25]
    assert [parse_size(text) for text in ("500", "500kB", "1.5 MB/s", "2GiB")] == [500, 500_000, 1_500_000, 2**31]
    assert [parse_share(text, 100) for text in ("3", "7%", " 0.1 %")] == [3, 7, 1]


def test_pasted_token_survives_line_breaks_and_quotes_but_not_a_cut():
    text = TOKEN.text()
    assert parse_token(f' "{text[:50]}\r\n{text[50:]}"\n') == TOKEN
    for length in range(len(text)):
        with pytest.raises(BadInput, match="cut short"):
            parse_token(text[:length])


@given(st.text(alphabet="0123456789.:%[]/smhkMBi ew1²٣-", max_size=16))
def test_any_text_parses_or_is_bad_input(text):
    for parse in (parse_duration, parse_size, lambda text: parse_share(text, 10)):
        with suppress(BadInput):
            assert 0 <= parse(text) < math.inf
    with suppress(BadInput):
        assert split_address(join_address(*split_address(text))) == split_address(text)


@given(st.binary(max_size=40), st.integers(1, 12))
def test_frame_comes_back_whole_or_is_refused(payload, cut):
    frame = pack_frame(Infer(picture=True), payload)
    assert unpack_frame(frame) == (encode(Infer(picture=True)), payload)
    for damaged in (frame[:-cut], frame + bytes(cut)):
        with pytest.raises(BadInput):
            unpack_frame(damaged)


@given(st.lists(st.floats(0.01, 1e5), min_size=1), st.integers(1, 100))
def test_merged_histograms_give_percentiles_within_their_stated_error(latencies, percent):
    halves = [Histogram.of(Counter(map(bucket_of, latencies[start::2]))) for start in (0, 1)]
    merged = decode(encode(Histogram.merged(halves)), Histogram, "the histogram")
    exact = sorted(latencies)[math.ceil(len(latencies) * percent / 100) - 1]
    assert merged.percentile_ms(percent) == pytest.approx(exact, rel=0.023)


def test_sender_is_read_from_the_topic_and_must_be_in_its_own_shard():
    device = "ab" + "0" * 18
    assert topics.parse_up(topics.up(device, topics.Up.WILL)) == (device, "will")
    assert topics.parse_up(f"edgeward/v1/up/cd/{device}/will") is None
    assert topics.parse_up(f"edgeward/v2/up/ab/{device}/will") is None
