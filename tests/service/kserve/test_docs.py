"""The examples in the pages on ONNX and on serving run, and print what the pages say."""

import subprocess

import pytest

from benchmarks.encoder import Encoder
from tests.sdk.test_docs import examples


@pytest.mark.slow
def test_the_pages(serve, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ((source, printed),) = examples("onnx.md", "python")
    exec(source.replace("connect()", 'connect(engine="cpu")'), {})
    assert capsys.readouterr().out == printed

    (tmp_path / "model.onnx").rename("pair.onnx")
    (tmp_path / "pair.toml").write_text('engine = "cpu"')
    (tmp_path / "text.onnx").write_bytes(Encoder(layers=0, width=8, words=9).model().SerializeToString())
    ((settings, _),) = examples("serving.md", "toml")
    (tmp_path / "text.toml").write_text('engine = "cpu"\n' + settings.replace("sequence_length", "sequence"))
    served = serve()
    assert served.triton.is_model_ready("text")
    address = served.server.url.removeprefix("http://")
    ((source, printed),) = examples("serving.md", "python")
    exec(source.replace("localhost:8470", address), {})
    assert capsys.readouterr().out == printed
    ((script, printed),) = examples("serving.md", "bash")
    command = ["bash", "-ec", script.replace("localhost:8470", f"--noproxy '*' {address}")]
    assert subprocess.run(command, capture_output=True, text=True).stdout == printed.strip()
