"""A session on poisoned memory, in process, that takes and gives arrays."""

import numpy as np

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.wire.request import parse_request
from tests.engine.harness import _as_laid, _packed, _unpacked, poisoned_engine


def op(kind, args, detach=False, **fields):
    """`args` is `"src=x dst=y"`."""
    entry = {"primitive": {"kind": kind, **fields}, "args": dict(pair.split("=") for pair in args.split())}
    return entry | ({"detach": True} if detach else {})


def program(inputs, ops, outputs, **fields):
    return {"kind": "program", "inputs": inputs, "ops": ops, "outputs": outputs, **fields}


class Workbench:
    def __init__(self, engine="cpu", **tensors):
        self.engine = poisoned_engine(engine)
        self.session = Session(self.engine)
        self.put(**tensors)

    def put(self, **tensors):
        laid = {name: _as_laid(values) for name, values in tensors.items()}
        uploads = [self.session.upload(MemoryDesc(**own.spec)) for own in laid.values()]
        for upload, own in zip(uploads, laid.values(), strict=True):
            upload.fill(_packed(own))
        self.session.run(parse_request({"inputs": [{"name": name, **own.spec} for name, own in laid.items()]}), uploads)

    def request(self, ops, fetch=(), **fields):
        answer = self.session.run(parse_request({"ops": ops, "fetch": list(fetch), **fields}))
        return {download.name: _unpacked(download) for download in answer.outputs}

    def __getitem__(self, name):
        return self.request([], [name])[name]

    def operation(self, descriptor):
        return resolve_json(descriptor, self.session.tensors())

    def primitive(self, descriptor):
        return self.engine.primitive(self.operation(descriptor))

    def run(self, descriptor):
        """Binds each argument to the tensor of its name, and gives what is written."""
        arguments = self.operation(descriptor).arguments
        written = [name for name, (_, role) in arguments.items() if role != "input" and name != "workspace"]
        return self.request([{"primitive": descriptor, "args": {name: name for name in arguments}}], written)

    def train(self, descriptor, **seeds):
        """Forward, then backward with these gradients of the outputs. Gives what both write."""
        results = self.run(descriptor | {"prop": "forward_training"})
        self.put(**{f"diff_{name}": np.asarray(values, results[name].dtype) for name, values in seeds.items()})
        return results | self.run(descriptor | {"prop": "backward"})

    def stages(self, descriptor):
        """What runs: the kind of each step's main op, then the program's other ops in it, as `"matmul+add+relu"`."""
        written = {f"ops[{index}]": own["primitive"] for index, own in enumerate(descriptor["ops"])}

        def spelled(stage):
            others = (own for origin, own in written.items() if origin in stage.origins[1:])
            return "+".join([stage.operation.descriptor.kind, *(own.get("algorithm", own["kind"]) for own in others)])

        return list(map(spelled, self.primitive(descriptor).outline.stages))
