import numpy as np
import pytest

import tensorwire as tw
from tensorwire_engine.core.errors import CheckFailed
from tests.engine.harness import Laid, run
from tests.engine.programs.workbench import Workbench, op, program

CHECK = {"kind": "check", "message": "no zeros, please"}


@pytest.mark.parametrize("dims", [(), (0,), (3, 5), (300_000,)])
def test_a_check_fails_on_any_zero(engine_name, dims):
    values = np.full(dims, 2**40)
    assert run(engine_name, CHECK, src=values) == {}
    if values.size:
        values.flat[-1] = 0
        with pytest.raises(CheckFailed, match="no zeros, please") as failure:
            run(engine_name, CHECK, src=values)
        assert failure.value.code == "check_failed"


def test_padding_is_not_checked():
    assert run("cpu", CHECK, src=Laid(np.ones((2, 3), bool), "aB8b")) == {}


@pytest.mark.parametrize("fields", [{}, {"fuse": False}, {"constants": ["b"]}, {"prop": "forward_training"}])
def test_a_program_that_fails_its_check_updates_nothing(fields):
    ops = [
        op("binary", "src=a src_1=b dst=sum", algorithm="add"),
        op("eltwise", "src=b dst=less", algorithm="linear", beta=-1),
        op("check", "src=less", message="b is 1"),
    ]
    descriptor = program({"a": {}, "b": {}}, ops, [], updates={"a": "sum"}, **fields)
    bench = Workbench(a=[10, 20], b=[2, 3])
    assert bench.run(descriptor)["a"].tolist() == [12, 23]
    bench.put(b=[2, 1])
    with pytest.raises(CheckFailed, match=r"ops\[2\]: b is 1"):
        bench.run(descriptor)
    assert bench["a"].tolist() == [12, 23]


def test_the_sdk_raises_it():
    with tw.connect(engine="cpu") as session, pytest.raises(tw.CheckFailed, match="no zeros, please"):
        tw.ops.run(CHECK, src=session.upload([1, 0]))
        session.wait()
