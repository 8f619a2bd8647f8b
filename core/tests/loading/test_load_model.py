import gc
import os
import weakref

import pytest
import tiny
from click.testing import CliRunner

import modelbay
from modelbay import cache
from modelbay.cli import main
from modelbay.loading.model import load_model
from modelbay.pipeline.library.package import Package
from modelbay.pipeline.source import Source


def counted(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or method(*a, **k))
    return calls


def test_the_folder_and_the_library_are_each_read_once(tiny_llama, tmp_path, monkeypatch):
    library = tmp_path / "model.tar"
    flags = ["-q", "q8", "--overrides", "context_window_size=128", "-o", str(library)]
    assert not CliRunner().invoke(main, ["compile", str(tiny_llama), *flags]).exit_code
    opened, read = counted(monkeypatch, Source, "open"), counted(monkeypatch, Package, "read")
    loaded = load_model(tiny_llama, {"model_lib": library})
    loaded.holds.release()
    assert (len(opened), len(read)) == (1, 1)
    assert (loaded.manifest.quantization, loaded.backend.budget.context) == ("q8", 128)


def held():
    return set((cache.home() / "holds").glob(f"{os.getpid()}-*.held"))


def test_closing_gives_back_the_runner_and_the_cache_entries(tiny_llama):
    before = held()
    with modelbay.Engine(tiny_llama, quantization="q8", threads=1) as engine:
        runner, own = weakref.ref(engine._model.runner), held() - before
        assert own
    gc.collect()
    assert runner() is None and not own & held()


@pytest.mark.parametrize("fault", ["options", "generation config"])
def test_a_failed_start_holds_nothing(tmp_path, fault):
    tiny.write_llama(tmp_path)
    if fault == "generation config":
        tiny.write_json(tmp_path / "generation_config.json", {"do_sample": True, "top_p": "high"})
    before, context = held(), 1 << 20 if fault == "options" else None
    with pytest.raises(modelbay.ModelbayError, match=r"context_window_size|top_p"):
        modelbay.Engine(tmp_path, quantization="q8", context_window_size=context)
    assert held() <= before
