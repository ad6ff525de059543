"""`chat` on a real terminal and on a pipe, and the verbs for scripts."""

import fcntl
import json
import os
import pty
import select
import shutil
import signal
import termios
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from commands import printed_commands

DESK = ("--agent", "desk", "--plugin", "talk.py")
CHAT = ("chat", *DESK, "--conversation", "c")
CTRL_C, CTRL_D = "\x03", "\x04"


@pytest.fixture(autouse=True)
def talk(salvor):
    shutil.copy(Path(__file__).with_name("talk.py"), salvor.folder)


class Terminal:
    """The command on a pty that it controls, so that keys send signals as they do for a person."""

    def __init__(self, salvor, *arguments):
        salvor.env["TERM"] = "vt100"
        self.screen, device = pty.openpty()
        self.process = salvor.launch(
            *arguments,
            **dict.fromkeys(("stdin", "stdout", "stderr"), device),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(device)
        self.shown, self.place = b"", 0

    def expect(self, *texts):
        """Wait for each text in turn, and return what was shown on the way."""
        start = self.place
        for text in texts:
            while (found := self.shown.find(text.encode(), self.place)) < 0:
                assert select.select([self.screen], [], [], 40)[0], (text, self.shown)
                try:
                    self.shown += os.read(self.screen, 65536)
                except OSError:
                    pytest.fail(f"it ended before {text!r}: {self.shown.decode()}")
            self.place = found + len(text.encode())
        return self.shown[start : self.place].decode()

    def type(self, keys, *then):
        os.write(self.screen, keys.encode())
        return self.expect(*then)

    def await_idle(self):
        """Python's `input` sees a signal late unless it comes while that waits for a key."""
        stat, asleep = Path(f"/proc/{self.process.pid}/stat"), 0
        while asleep < 5:
            time.sleep(0.02)
            asleep = asleep + 1 if not stat.exists() or ") S " in stat.read_text() else 0

    def leave(self):
        self.type(CTRL_D, "--conversation")
        assert self.process.wait() == 0


@pytest.fixture
def chat(salvor):
    with ExitStack() as stack:

        def begin(*more, until="you> "):
            terminal = Terminal(salvor, *CHAT, *more)
            stack.callback(os.close, terminal.screen)
            terminal.expect(until)
            return terminal

        yield begin


def said(salvor):
    return salvor("conversation", "c").stdout.splitlines()


def test_only_a_clear_yes_approves_and_all_of_the_call_is_shown(salvor, chat):
    terminal, memo = chat(), "x" * 2500 + "\u200bend"
    shown = terminal.type(f"refund {json.dumps({'memo': memo})}\r", "Approve? [y/n] ")
    assert f'"refund" {{\r\n  "memo": "{"x" * 2500}\\u200bend"' in shown
    for unclear in ("", "yes, but half", "ok", "nobody minds"):
        terminal.type(f"{unclear}\r", "Answer yes or no", "[y/n] ")
    terminal.type("no, too much\r", "desk> ", "was not made: too much", "you> ")
    assert salvor.lines("ledger") == []
    terminal.type("refund\r", "[y/n] ")
    terminal.type("Yes\r", "desk> re: result refunded", "you> ")
    terminal.leave()
    assert salvor.lines("ledger") == ["refund"]


def test_what_is_typed_ahead_answers_nothing(salvor, chat):
    terminal = chat()
    salvor.write("hold", "")
    terminal.type("slowly refund\ryes\r", "desk> One moment")
    terminal.type("y\ry", "y\r\ny")
    (salvor.folder / "hold").unlink()
    terminal.expect("[y/n] ")
    terminal.type("\r", "Answer yes or no", "[y/n] ")
    terminal.type("n\r", "re: yes #", "re: y #", "you> ")
    terminal.leave()
    assert salvor.lines("ledger") == []


def test_ctrl_c_stops_a_reply_keeps_its_text_and_stays(salvor, chat):
    terminal = chat()
    salvor.write("hold", "")
    terminal.type("slowly\r", "desk> One moment")
    assert "withdrawn" not in terminal.type(CTRL_C, "[stopped]", "you> ")
    terminal.type("half a line", "half a line")
    terminal.await_idle()
    terminal.type(CTRL_C, "Ctrl-D leaves", "you> ")
    terminal.type("refund\r", "[y/n] ")
    terminal.await_idle()
    terminal.type(CTRL_C, "[stopped]", "you> ")
    terminal.type("hi\r", "desk> re: hi", "you> ")
    terminal.leave()
    assert said(salvor)[:2] == ["you> slowly", "agent> One moment"]
    assert salvor.lines("ledger") == [] and "half" not in str(said(salvor))


def test_ctrl_c_lets_a_write_finish(salvor, chat):
    terminal = chat()
    salvor.write("hold", "")
    terminal.type("wire\r")
    salvor.await_file("ledger", terminal.process)
    terminal.type(CTRL_C, "waiting for the write")
    terminal.type(CTRL_C, "you> ")
    (salvor.folder / "hold").unlink()
    terminal.type("well?\r", "desk> re: well?", "you> ")
    terminal.leave()
    assert "  [result: wired]" in said(salvor) and salvor.lines("ledger") == ["wire"]


def test_a_restart_shows_the_last_messages_and_the_open_wait(salvor, chat):
    first = chat("--label", "who=ada")
    first.type("hi\r", "re: hi", "you> ")
    first.type("refund\r", "[y/n] ")
    first.leave()
    salvor("send", "c", "and then?", *DESK)
    assert "somebody else's" in salvor(*CHAT, "--label", "who=bo", code=1).stderr
    second = chat(until="[y/n] ")
    assert b"you> hi\r\nagent> re: hi #1\r\n" in second.shown
    assert b"you> refund" in second.shown and b"not run" not in second.shown
    second.type("y\r", "desk> re: result refunded", "desk> re: and then?", "you> ")
    salvor.write("hold", "")
    second.type("slowly\r", "One moment")
    second.process.send_signal(signal.SIGKILL)
    second.process.wait()
    (salvor.folder / "hold").unlink()
    third = chat(until="desk> One moment")
    third.expect("re: slowly", "you> ")
    third.await_idle()
    third.process.terminate()
    assert (third.process.wait(), salvor.lines("ledger")) == (143, ["refund"])


def test_other_waits_are_asked_inline_and_nobody_s_text_is_obeyed(salvor, chat):
    terminal = chat()
    terminal.type("escapes\r", "\\u001b[2J", "you> ")
    terminal.type("form\r", "Which?", "code (string)> ")
    terminal.type("007\r", "count (integer)> ")
    terminal.type("two\r", "(optional)> ")
    terminal.type("\r", "does not fit", "code (string)> ")
    terminal.type("007\r", "count (integer)> ")
    terminal.type("2\r", "(optional)> ")
    terminal.type("\r", '{"code":"007","count":2}', "you> ")
    terminal.type("long\r", "It began", "for 200 tokens? [y/n] ")
    terminal.type("y\r", "re: long", "you> ")
    terminal.type("flaky\r", "the model is down", "Try again? [y/n] ")
    terminal.type("n\r", "[stopped]", "you> ")
    terminal.type("flaky\r", "Try again? [y/n] ")
    salvor.write("mended", "")
    terminal.type("y\r", "re: flaky", "you> ")
    [happened, _] = printed_commands(terminal.type("lost\r", "Press Enter", "you> "))
    salvor.paste(happened.replace("<json>", '"found"'))
    terminal.type("\r", "re: result found", "you> ")
    terminal.type("transfer_to_billing\r", "billing> ", "you> ")
    terminal.type("still you?\r", "billing> re: still you?", "you> ")
    terminal.leave()
    shown = terminal.shown.decode() + salvor("conversation", "c").stdout
    assert not any(escape in shown for escape in ("\x1b]", "\x1b[2J", "\x07", "\x9b"))


def test_a_reply_that_another_process_writes_is_shown_first(salvor, chat):
    terminal = chat()
    salvor.write("hold", "")
    salvor.launch("send", "c", "slowly", *DESK)
    while not list(salvor.folder.glob("salvor.db-text/*")):
        time.sleep(0.01)
    terminal.type("mine\r", "you> slowly", "desk> One moment")
    (salvor.folder / "hold").unlink()
    terminal.expect("re: slowly #1", "desk> re: mine #3", "you> ")


def test_a_budget_is_extended_inline(chat):
    terminal = chat("--max-steps", 1)
    terminal.type("wire\r", "1 more (steps)? [y/n] ")
    terminal.type("y\r", "re: result wired", "you> ")


def test_piped_lines_are_messages_and_never_answers(salvor):
    result = salvor(*CHAT, stdin="\ufeffhi\r\n\nrefund\nyes")
    assert (result.stdout, salvor.lines("ledger")) == ("desk> re: hi #1\n", [])
    assert "salvor_instructions" not in result.stderr
    approve, again = printed_commands(result.stderr)
    salvor.paste(approve)
    assert salvor.paste(again).stdout.endswith("you> yes\nagent> re: yes #7\n")
    assert salvor.lines("ledger") == ["refund"]
    assert "the model is down" in salvor(*CHAT, stdin="flaky\n", code=1).stderr
    typed = salvor("chat", *DESK, "--agent", "typed", stdin='salvor_answer {"a": 1}\n')
    assert typed.stdout == 'typed> {"a":1}\n'


def test_send_is_safe_to_repeat_and_says_what_holds_a_message_up(salvor):
    first = [salvor.json("send", "c", "hi", "--message-id", "1", *DESK) for _ in range(2)]
    assert first[0] == first[1] and first[0]["status"]["output"] == "re: hi #1"
    salvor("send", "c", "-", *DESK, stdin="refund\n")
    assert "is busy" in salvor("send", "c", "no", "--if-busy", "reject", *DESK, code=1).stderr
    queued = salvor("send", "c", "yes", *DESK).stdout
    resumed = salvor("resume", queued.split()[1], "--plugin", "talk.py").stdout
    assert "is queued behind" in queued and printed_commands(resumed) == printed_commands(queued)
    [approve] = printed_commands(queued)
    salvor.paste(approve)
    assert salvor.json("conversation", "c")[-1]["content"][0]["text"] == "re: yes #7"
    assert "no conversation" in salvor.refusal("conversation", "d")


def test_a_message_behind_a_write_in_doubt_gets_the_commands_that_free_it(salvor):
    salvor("send", "c", "lost", *DESK, code=1)
    held = salvor("send", "c", "well?", "--if-busy", "interrupt", *DESK, code=1).stdout
    _, not_performed, go_on = printed_commands(held)
    salvor.paste(not_performed)
    assert "re: well?" in salvor.paste(go_on).stdout


@pytest.mark.parametrize(("message", "answer"), [("long", "re: long"), ("mute", "my voice")])
def test_the_hint_for_a_cut_off_or_empty_reply_leads_on(salvor, message, answer):
    [hint] = printed_commands(salvor("run", *DESK, "--input", f'"{message}"', code=1).stdout)
    salvor.write("mended", "")
    assert answer in salvor.paste(hint).stdout


def test_run_goes_on_from_a_file_of_messages(salvor):
    run = ("run", *DESK, "--input", '"hi"', "--messages", "old.json")
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    salvor.write("old.json", [{"role": "system", "content": "Be kind."}])
    assert "old.json: message 0 is a system prompt" in salvor.refusal(*run)
    for content in (messages, {"messages": messages}):
        salvor.write("old.json", content)
        assert salvor.json(*run)["status"]["output"] == "re: hi #3"
