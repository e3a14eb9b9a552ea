"""A served ONNX file."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tensorwire_engine import onnx
from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import InvalidArguments, TensorwireError, Unimplemented, brief
from tensorwire_engine.core.layout import Dims
from tensorwire_engine.runtime.engine import Engine

from ..threads import run_on_own_loop
from .batching import Batcher
from .config import Config
from .probes import obstacle_to_batching, with_text_padding
from .runner import Arrays, Runner
from .served import Served
from .shaping import Shaper
from .signature import Signature
from .triton_config import TritonConfig

_log = logging.getLogger("tensorwire")


class OnnxModel(Served):
    platform = "onnx_onnxv1"

    def __init__(
        self, name: str, version: str, file: Path, config: Config, triton: TritonConfig, engine: Engine
    ) -> None:
        """Reads the file, uploads its weights and warms it up. Blocks."""
        model = onnx.load(file, config.outputs)
        for own, port in (*model.inputs.items(), *model.outputs.items()):
            if port.is_sequence or port.is_optional:
                raise Unimplemented(f"{brief(own)} is a sequence or an optional, and the protocol carries only tensors")
        max_batch_size = triton.max_batch_size and (config.batching or triton).max_batch_size
        signature = Signature(model.inputs, model.outputs, triton.inputs, triton.outputs, max_batch_size)
        super().__init__(name, version, signature)
        self._runner = Runner(model, engine, config.compute_dtype)
        try:
            self._runner.load()
            self._config = config = self._safe_config(model, config)
            self._shaper = Shaper(model, config)
            shapes = [*(self._shaper.all_dims() if config.warm_up else ()), *self._warm_up_dims(triton)]
            if shapes and model.deciding:
                _log.warning(
                    "the model %a is not warmed up, since the values of %a decide dims", name, model.deciding[0]
                )
            else:
                self._runner.warm_up(shapes)
        except BaseException:
            self._runner.close()
            raise
        self.batcher = Batcher(self._runner, self._shaper, config, self.statistics)

    @property
    def engine(self) -> Engine:
        return self._runner.engine

    def scheduling(self) -> dict[str, Any]:
        kind = "KIND_CPU" if self.engine.device.is_host else "KIND_GPU"
        fields: dict[str, Any] = {
            "backend": "tensorwire",
            "instance_group": [{"name": self.engine.id, "kind": kind, "count": self._config.concurrency}],
        }
        if batching := self._config.batching:
            fields["max_batch_size"] = batching.max_batch_size
            fields["dynamic_batching"] = {
                "max_queue_delay_microseconds": round(batching.max_delay_seconds * 1e6),
                "preferred_batch_size": batching.preferred_batch_sizes,
            }
        return fields

    async def _infer(self, arrays: Arrays, wanted: Collection[str], deadline: float) -> dict[str, Array]:
        return await self.batcher.infer(arrays, wanted, deadline)

    def _close(self) -> None:
        self._runner.close()

    def _safe_config(self, model: onnx.Model, config: Config) -> Config:
        """Drops the batching if it would change the model's answers, and adds padding for texts if that does not."""
        if (config.batching or config.padding) and _quantizes_dynamically(model):
            _log.warning("the model %a quantizes dynamically, so each request runs alone and unpadded", self.name)
            return config.model_copy(update={"batching": None, "padding": None, "warm_up": False})
        if not config.batching:
            return config
        if not model.deciding:
            Shaper(model, config)  # refuses settings that do not fit the model's dims
        ports = self.signature.model_ports(self.signature.inputs)
        if obstacle := run_on_own_loop(obstacle_to_batching(model, ports, config, self._runner)):
            _log.warning("the model %a %s, so each request runs alone", self.name, obstacle)
            return config.model_copy(update={"batching": None})
        if not config.padding and (config := run_on_own_loop(with_text_padding(model, config, self._runner))).padding:
            _log.info("the model %a ignores masked positions, so texts of different lengths share batches", self.name)
        return config

    def _warm_up_dims(self, triton: TritonConfig) -> Iterator[dict[str, Dims]]:
        """The dims with which the model would run each sample of Triton's `model_warmup`."""
        for name, shapes in triton.warm_up_samples:
            try:
                dims = self._shaper.dims_alone(self.signature.model_dims(shapes))
            except TensorwireError as error:
                raise InvalidArguments(f"the model_warmup {brief(name)} in config.pbtxt: {error.detail}") from None
            yield dims


def _quantizes_dynamically(model: onnx.Model) -> bool:
    """Whether the model takes scales from whole tensors, so that other requests or padding would change its answers."""
    return any("DynamicQuantize" in node.op_type for node in model.graph.all_nodes())
