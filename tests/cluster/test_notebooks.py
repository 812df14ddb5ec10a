import tunebook as tb
from tests.helpers import ROOT, nbval


def test_the_scale_out_notebook_loses_its_first_worker_and_runs_again(tmp_path):
    nbval(ROOT / "notebooks/11_scale_out.ipynb", tmp_path, 2, {'"steps": 50': '"steps": 30'})
    run = tb.Run(tmp_path / "runs/two-workers")
    assert "A worker was lost" in run.status.message
    assert run.metrics()["step"].tolist() == list(range(1, 31))
    alone = tb.Run(tmp_path / "runs/one-worker")
    assert (run.batch(15).noised == alone.batch(15).noised).all()
    total = tb.diff(run, alone).total
    assert total.distance < 0.001 * total.norm_a


def test_the_keras_notebook_resumes_compares_and_trains_on_two_workers(tmp_path):
    check = "assert history.epoch[0] == 5 and np.square(learnt - y).mean() < y.var() / 10"
    nbval(ROOT / "notebooks/10_keras.ipynb", tmp_path, 1, {"epochs=10": "epochs=4"}, check)
    fast, slow = (tb.Run(tmp_path / "runs/keras" / name) for name in ("fast", "slow"))
    assert fast.held_out_loss()[fast.status.step] < slow.held_out_loss()[slow.status.step]
    assert len(list(tmp_path.glob("ray_results/*/checkpoint_*/model.keras"))) == 4
