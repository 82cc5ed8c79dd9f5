import numpy as np
import pytest

from validation.versus_adam import data, search, tasks
from validation.versus_adam.__main__ import main


def test_it_reports_and_resumes_after_an_interruption(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(tasks.TASKS, "smooth", tasks.TASKS["smooth"]._replace(steps=(4, 4, 4)))
    arguments = f"{tmp_path} --tasks smooth --batches 256 --jobs 1 --results {tmp_path}".split()
    main(arguments)
    results, printed = tmp_path / "versus-adam.jsonl", capsys.readouterr().out
    whole = search.ledger(results).runs
    results.write_text(results.read_text()[:-30])
    main(arguments)
    assert search.ledger(results).runs == whole
    assert "| smooth | 256 |" in printed
    assert capsys.readouterr().out == printed
    assert len(list(tmp_path.glob("*.png"))) == 2


@pytest.mark.parametrize("best", [-9, -4, 1])
def test_the_search_widens_until_the_best_is_inside(best):
    tried = set()

    def get(key):
        tried.add(key[-2])
        return {"validation": abs(key[-2] - best) if key[-2] < best + 2 else np.nan}

    assert search.tuned_runs(tasks.CELLS[0], "adam", get)[0] == best
    assert {best - 1, best + 1} <= tried


def test_the_burgers_solver_matches_the_cole_hopf_solution():
    def exact(time):
        x, decay = np.linspace(0, 2 * np.pi, 128, endpoint=False), np.exp(-0.1 * time)
        return 0.2 * decay * np.sin(x) / (1.2 + decay * np.cos(x))

    np.testing.assert_allclose(data.solve_burgers(exact(0), 0.1, 1, 80), exact(1), atol=1e-7)
