"""The journal's events, and the retracing of a choice's tokens."""

import json

import pytest

from kvrelay.serving_api.openai_api import DONE
from kvrelay_worker.frontend.migration.choice import Choice, Ending, note_step
from kvrelay_worker.frontend.migration.journal import Diverged, Journal


def event(choice, text="", name="first"):
    choices = "" if choice is None else f'{{"index":{choice},"text":"{text}"}}'
    head = f'"id":"\\"{name}","object":"o","created":{len(name)}'
    return f'data: {{{head},"choices":[{choices}]}}\n\n'.encode()


def journal_after(*events):
    journal = Journal()
    journal.next_prompt()
    resumed = Journal(b"".join(journal.pass_event(e)[1] for e in events))
    resumed.next_prompt()
    return resumed


def test_only_unsent_events_pass_and_under_the_first_id_in_whatever_order_choices_come():
    journal = journal_after(event(0, "a"), event(1, "x"), event(0, "b"))
    again = [(1, "x"), (1, "y"), (0, "a"), (0, "b"), (0, "c"), (None, "")]
    passed = [journal.pass_event(event(*fields, name="second"))[0] for fields in again]
    assert passed == [b"", event(1, "y"), b"", b"", event(0, "c"), event(None)]
    assert journal.pass_event(DONE) == (DONE, b"")


def test_stream_that_ends_short_of_what_was_sent_has_diverged_unless_it_says_why():
    with pytest.raises(Diverged):
        journal_after(event(0)).pass_event(DONE)
    journal, error = journal_after(event(0)), b'data: {"error": {}}\n\n'
    assert [journal.pass_event(e)[0] for e in (error, DONE)] == [error, DONE]


@pytest.mark.parametrize("odd", [event(0) * 2, event(0)[:-3], b"event: other\n\n"])
def test_event_of_an_unknown_form_has_no_journal(odd):
    assert journal_after().pass_event(odd) == (odd, b"")
    with pytest.raises(Diverged):
        journal_after(event(0)).pass_event(odd)


def test_named_events_keep_their_first_ids_and_have_no_journal_on_an_attached_worker():
    def named(*ids):
        return [b'event: response.x\ndata: {"item_id":"%s"}\n\n' % name for name in ids]

    first = Journal(sees_tokens=True)
    resumed = Journal(b"".join(first.pass_event(e)[1] for e in named(b"a", b"b")), sees_tokens=True)
    passed = [resumed.pass_event(e)[0] for e in named(b"x", b"y", b"z", b"y", b"x")]
    assert passed == [b"", b"", *named(b"z", b"b", b"a")]
    assert Journal().pass_event(*named(b"a"))[1] == b""


class Letters:
    """Token n is letter n, and "cd" is a stop string."""

    def __init__(self):
        self.text, self.sent = "", 0

    def update(self, token_ids, stop_terminated):
        self.text += "" if stop_terminated else "".join(chr(97 + n) for n in token_ids)
        return "cd" if self.text.endswith("cd") else None

    def get_next_output_text(self, finished, delta):
        text, self.sent = self.text[self.sent :], len(self.text)
        return text


def retrace(*past, ending=None):
    notes = Journal().notes
    for ids in past:
        note_step(notes, 0, 0, ids, ending if ids is past[-1] else None)
    choice = Choice(Letters())
    choice.expect(notes.steps)
    return choice


def seen(choice):
    return [(s.text, s.logprobs, s.ending, s.is_new) for s in choice.steps()]


def test_replay_is_cut_as_the_journal_was_however_it_arrives():
    choice = retrace([0], [1, 1])
    choice.add([0, 1], "pq", None)
    assert seen(choice) == [("a", ["p"], None, False)]
    choice.add([1, 4, 9], "rst", Ending("stop", 9))
    assert seen(choice) == [
        ("bb", ["q", "r"], None, False),
        ("e", ["s", "t"], Ending("stop", 9), True),
    ]


def test_stop_string_that_straddles_the_move_ends_the_choice():
    choice = retrace([0, 2])
    assert choice.add_journaled_tokens() == [0, 2]
    assert seen(choice) == [("ac", [], None, False)]
    choice.add([3, 4], (), None)
    assert (seen(choice), choice.finished) == ([("d", [], Ending("stop", "cd"), True)], True)
    assert seen(choice) == []


@pytest.mark.parametrize("ending", [Ending("length"), Ending("stop"), Ending("stop", 0)])
def test_choice_that_had_ended_needs_no_engine(ending):
    choice = retrace([1], [0], ending=ending)
    choice.add_journaled_tokens()
    assert (seen(choice)[-1][2:], choice.finished) == ((ending, False), True)


@pytest.mark.parametrize(
    ("token_ids", "ending"), [([0, 4], None), ([0], Ending("stop")), ([0, 1], Ending("length"))]
)
def test_replay_that_differs_has_diverged(token_ids, ending):
    choice = retrace([0, 1])
    choice.add(token_ids, (), ending)
    with pytest.raises(Diverged):
        seen(choice)


def test_order_and_spacing_of_an_events_keys_do_not_matter():
    def reordered(name, text):
        choices = [{"text": text, "index": 1}]
        fields = {"model": "m", "choices": choices, "created": len(name), "id": name}
        return f"data: {json.dumps(fields)}\n\n".encode()

    journal = journal_after(reordered("first", "a"))
    dropped, passed = (journal.pass_event(reordered("second", text))[0] for text in "ab")
    assert (dropped, json.loads(passed[6:])) == (b"", json.loads(reordered("first", "b")[6:]))
