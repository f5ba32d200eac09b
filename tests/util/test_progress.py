import sys
import types

from tensorgen.util import progress


def test_no_bar_is_drawn_into_a_pipe_by_a_program_that_only_imports_ipykernel(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    with progress.ProgressBar("Reading", lambda: (1, 2)) as bar:
        bar.tick()
    assert capfd.readouterr() == ("", "")
