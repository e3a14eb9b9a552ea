"""A program's arguments, its identity, what it refuses, and what a failure leaves behind."""

import numpy as np
import pytest
import torch

import tensorwire as tw
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.harness import Laid

from .workbench import Workbench, op, program

X = {"x": {"dims": [2, 3]}}
TANH = op("eltwise", "src=x dst=y", algorithm="tanh")
LAYER = program(
    {"x": {"dims": [2, 3]}, "w": {"dims": [3, 3]}},
    [op("matmul", "src=x weights=w dst=h"), op("eltwise", "src=h dst=y", algorithm="tanh")],
    ["y"],
    wrt=["w"],
)


def normal(*dims, seed=0):
    return np.random.default_rng([seed, *dims]).normal(size=dims).astype(np.float32)


def roles(descriptor):
    return {name: role for name, (_, role) in resolve_json(descriptor).arguments.items()}


def test_the_arguments_of_each_prop():
    assert roles(LAYER) == {"x": "input", "w": "input", "y": "output"}
    assert roles(LAYER | {"prop": "forward_training"}) == roles(LAYER) | {"workspace": "output"}
    inputs = dict.fromkeys(["x", "w", "workspace", "diff_y"], "input")
    assert roles(LAYER | {"prop": "backward"}) == inputs | {"diff_w": "output"}


def test_spellings_share_an_id_and_every_field_changes_it():
    key = resolve_json(LAYER).key
    respelled = LAYER | {
        "inputs": {"w": {"dims": [3, 3], "format": "oi"}, "x": {"dims": [2, 3], "dtype": "float32"}},
        "ops": [op("matmul", "dst=h weights=w src=x", src={"dims": [2, 3]}), LAYER["ops"][1]],
        "outputs": {"y": {"format": "ab"}},
        "of": ["y"],
        "fuse": True,
    }
    assert resolve_json(respelled).key == key == resolve_json(resolve_json(LAYER).descriptor.to_json()).key
    changes = [
        {"prop": "forward_training"},
        {"ops": [LAYER["ops"][0], op("eltwise", "src=h dst=y", algorithm="relu")]},
        {"ops": [LAYER["ops"][0], op("eltwise", "src=h dst=y", algorithm="tanh", detach=True)]},
        {"outputs": ["y", "h"]},
        {"outputs": {"y": {"dtype": "bf16"}}},
        {"updates": {"x": "y"}},
        {"constants": ["w"]},
        {"wrt": ["x"]},
        {"of": []},
        {"compute_dtype": "bf16"},
        {"fuse": False},
    ]
    assert len({key, *(resolve_json(LAYER | change).key for change in changes)}) == len(changes) + 1


@pytest.mark.parametrize(
    ("descriptor", "message"),
    [
        (program(X, [op("eltwise", "src=z dst=y", algorithm="tanh")], ["y"]), r"ops\[0\].args.src.*'z'.*no earlier op"),
        (program(X, [TANH, TANH], ["y"]), r"ops\[1\].args.dst: 'y' is assigned twice"),
        (program(X, [op("matmul", "src=x weights=x dst=y")], ["y"]), r"ops\[0\].args.weights: matmul needs 3 rows"),
        (program(X, [{"primitive": "0" * 64, "args": {}}], []), "takes no ids"),
        (program(X, [op("nothing", "")], []), r"ops\[0\].primitive: kind: needs one of"),
        (program(X, [TANH], ["z"]), "outputs: no op of the program writes 'z'"),
        (program(X, [TANH], ["x"]), "outputs: 'x' is an input"),
        (program(X, [TANH], {"y": {"dims": [6]}}), r"outputs.y: needs dims \[2, 3\]"),
        (program(["x"], [TANH], ["y"]), "x: the program's inputs give no dims"),
        (program(X, [TANH], ["y"], wrt=["y"]), r"wrt: needs floating inputs, \['x'\]; got 'y'"),
        (program(X, [TANH], ["y"], prop="backward"), "wrt: a backward program needs"),
        (program(X, [TANH], ["y"], prop="backward_data", wrt=["x"]), "program takes the props"),
        (
            program(X, [TANH], ["y"], updates={"x": "y"}, constants=["x"]),
            "constants: needs inputs that are not updated",
        ),
        (program(X | {"w": {"dims": [1]}}, [TANH], ["y"], updates={"w": "y"}), r"updates: 'w' is \[1\]"),
        (program(X | {"workspace": {"dims": [1]}}, [TANH], ["y"], prop="forward_training"), "'workspace' of its own"),
        (program(X, [TANH], ["y"], dropout=True), "program takes no dropout"),
    ],
)
def test_a_faulty_program_is_refused_by_place(descriptor, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        resolve_json(descriptor)


def test_nesting_has_a_limit():
    nested = program(X, [TANH], ["y"])
    for _ in range(15):
        nested = program(X, [op(args="x=x y=y", **nested)], ["y"])
    np.testing.assert_allclose(Workbench(x=normal(2, 3)).run(nested)["y"], np.tanh(normal(2, 3)), atol=1e-6)
    with pytest.raises(tw.LimitExceeded, match="at most 16 deep"):
        resolve_json(program(X, [op(args="x=x y=y", **nested)], ["y"]))


def test_names_that_the_engine_uses_too_are_the_client_s():
    names = ["status", "scratchpad", "partial", "kind", "ops", "workspace", "dst"]
    bench = Workbench(**{name: normal(3, seed=seed) for seed, name in enumerate(names)})
    total = sum(bench[name] for name in names)
    sources = " ".join(f"src{f'_{index}' * bool(index)}={name}" for index, name in enumerate(names))
    results = bench.run(program(names, [op("sum", f"{sources} dst=y")], ["y"], updates={"partial": "y"}))
    np.testing.assert_allclose([results["y"], results["partial"]], [total, total], atol=1e-6)


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([op("sgd", "weights=x diff_weights=x learning_rate=rate"), TANH], r"ops\[0\]: sgd has no gradient"),
        (
            [op("layer_normalization", "src=x mean=y", prop="forward_training")],
            r"ops\[0\]: layer_normalization has no gradient of its mean",
        ),
        (
            [op("eltwise", "src=x diff_dst=x diff_src=y", algorithm="tanh", prop="backward")],
            r"ops\[0\]: eltwise has no gradient under prop backward",
        ),
    ],
)
def test_an_op_with_no_gradient_is_refused_by_name(ops, message):
    descriptor = program(X | {"rate": {"dims": [1]}}, ops, ["y"], wrt=["x"], prop="forward_training")
    with pytest.raises(tw.InvalidArguments, match=message):
        resolve_json(descriptor)
    resolve_json(descriptor | {"ops": [ops[0] | {"detach": True}, *ops[1:]]})


def test_no_gradient_passes_a_detached_op_or_a_whole_number():
    bench = Workbench(x=normal(2, 3), unused=normal(2))
    ops = [
        op("reorder", "src=x dst=frozen", detach=True),
        op("argmax", "src=x dst=best", axis=1),
        op("binary", "src=x src_1=frozen dst=y", algorithm="mul"),
    ]
    results = bench.train(program(["x", "unused"], ops, ["y", "best"], wrt=["x", "unused"]), y=np.ones((2, 3)))
    np.testing.assert_array_equal(results["diff_x"], normal(2, 3))
    np.testing.assert_array_equal(results["diff_unused"], [0, 0])


@pytest.mark.parametrize("fuse", [True, False])
def test_the_gradient_through_every_attribute(fuse):
    tensors = {"x": normal(4, 3), "w": normal(3, 6), "old": normal(4, 6), "slopes": normal(1, 6), "gain": normal(6)}
    draw = {"p": [0.25], "seed": np.array([5]), "offset": np.array([1])}
    bench = Workbench(**tensors, **draw, keep=normal(4, 6) > -1, other=normal(1, 1))
    post_ops = [
        {"kind": "sum", "scale": 0.5, "zero_point": 2},
        {"kind": "prelu", "mask": 2},
        {"kind": "binary", "algorithm": "select"},
        {"kind": "eltwise", "algorithm": "tanh", "scale": 3},
    ]
    args = (
        "src=x weights=w dst=y scales_weights=gain post_op_1_weights=slopes post_op_2_src_1=other post_op_2_src_2=keep"
    )
    args += " dropout_probability=p dropout_seed=seed dropout_offset=offset dropout_mask=mask"
    product = op("matmul", args, post_ops=post_ops, dropout=True, scales={"weights": {"mask": 2}})
    ops = [op("reorder", "src=old dst=y"), product]
    model = program([*tensors, *draw, "keep", "other"], ops, ["y", "mask"], wrt=list(tensors), fuse=fuse)
    results = bench.train(model, y=normal(4, 6, seed=1))

    x, w, old, slopes, gain = leaves = [torch.tensor(values).double().requires_grad_() for values in tensors.values()]
    value = x @ w * gain * torch.tensor(results["mask"]) / 0.75 + 0.5 * (old - 2)
    value = torch.where(
        torch.tensor(bench["keep"]), torch.where(value > 0, value, value * slopes), bench["other"].item()
    )
    (3 * value.tanh()).backward(torch.tensor(normal(4, 6, seed=1)).double())
    assert 0 < results["mask"].mean() < 1
    np.testing.assert_allclose(results["y"], 3 * value.tanh().detach(), atol=1e-5)
    np.testing.assert_allclose(bench.run(model)["y"], results["y"], atol=1e-5)
    for name, leaf in zip(tensors, leaves, strict=True):
        np.testing.assert_allclose(results[f"diff_{name}"], leaf.grad, atol=1e-5)


def test_backward_takes_a_gradient_as_it_is_stored():
    bench = Workbench(x=normal(2, 3), w=normal(3, 3))
    expected = bench.train(LAYER, y=[[1, 2, 3], [4, 5, 6]])["diff_w"]
    bench.put(diff_y=Laid(np.array([[1, 2, 3], [4, 5, 6]], np.float16), "ba"))
    np.testing.assert_array_equal(bench.run(LAYER | {"prop": "backward"})["diff_w"], expected)


def test_backward_refuses_an_input_that_has_changed_and_another_s_workspace():
    bench = Workbench(x=normal(2, 3), w=normal(3, 3))
    backward = LAYER | {"prop": "backward"}
    expected = bench.train(LAYER, y=normal(2, 3, seed=1))["diff_w"]
    bench.put(w=normal(3, 3, seed=1))  # which the gradient of w does not depend on
    np.testing.assert_array_equal(bench.run(backward)["diff_w"], expected)
    with pytest.raises(tw.InvalidArguments, match="written for another descriptor"):
        bench.run(backward | {"wrt": ["x"]})
    bench.put(x=normal(2, 3, seed=2))
    with pytest.raises(tw.InvalidArguments, match=r"args\.x: backward needs the very tensor"):
        bench.run(backward)


def test_a_nested_backward_is_held_to_the_same_rules():
    forward = op(args="x=x w=w y=y workspace=kept", **LAYER, prop="forward_training")
    backward = op(args="x=y w=w workspace=kept diff_y=x diff_w=g", **LAYER, prop="backward")
    with pytest.raises(tw.InvalidArguments, match=r"ops\[1\].args.x: backward needs the value that its forward had"):
        Workbench().primitive(program(LAYER["inputs"], [forward, backward], ["g"]))
    with pytest.raises(tw.InvalidArguments, match="for its backward alone"):
        resolve_json(program(LAYER["inputs"], [forward], ["kept"]))


def test_updates_take_effect_last_and_backward_sees_the_values_before_them():
    bench = Workbench(x=[1, 2], count=[3, 4], a=[5], b=[6])
    ops = [
        op("eltwise", "src=count dst=next", algorithm="linear", beta=1),
        op("binary", "src=x src_1=count dst=y", algorithm="mul"),
    ]
    model = program(["x", "count", "a", "b"], ops, ["y"], updates={"count": "next", "a": "b", "b": "a"}, wrt=["x"])
    results = {name: values.tolist() for name, values in bench.train(model, y=[1, 1]).items()}
    assert results == {"y": [3, 8], "count": [4, 5], "a": [6], "b": [5], "diff_x": [3, 4]}


def test_a_bad_label_is_named_and_leaves_the_weights_and_their_state(engine_name):
    state = {"w": normal(3, 3), "velocity": normal(3, 3, seed=1)}
    bench = Workbench(engine_name, x=normal(2, 3), labels=np.array([0, 3]), rate=[0.5], **state)
    ops = [op("matmul", "src=x weights=w dst=h"), op("cross_entropy", "src=h labels=labels dst=loss")]
    model = program(["x", "w", "labels"], ops, ["loss"], wrt=["w"])
    shared = "x=x w=w labels=labels workspace=kept"
    step = [
        op(args=f"{shared} loss=loss", **model, prop="forward_training"),
        op("fill", "dst=one", value=1, dst={"dims": []}),
        op(args=f"{shared} diff_loss=one diff_w=g", **model, prop="backward"),
        op("sgd", "weights=w diff_weights=g momentum_buffer=velocity learning_rate=rate", momentum=0.5),
    ]
    step = program(["x", "labels", "rate", *state], step, ["loss"])
    with pytest.raises(
        tw.IndexOutOfRange, match=r"args.labels: ops\[0\].ops\[1\]: cross_entropy needs labels from 0 to 2"
    ):
        bench.run(step)
    for name, values in state.items():
        np.testing.assert_array_equal(bench[name], values)
    with pytest.raises(tw.TensorInvalid):
        bench["loss"]
    bench.put(labels=np.array([0, 2]))
    assert (bench.run(step)["w"] != state["w"]).all()


def test_a_failed_first_execution_does_not_spoil_the_constants():
    bench = Workbench(table=normal(4, 2), w=normal(2, 2), ids=np.array([9]))
    ops = [
        op("eltwise", "src=w dst=e", algorithm="exp"),
        op("embedding", "weights=table indices=ids dst=rows"),
        op("matmul", "src=rows weights=e dst=y"),
    ]
    model = program(["table", "w", "ids"], ops, ["y"], constants=["table", "w"])
    with pytest.raises(tw.IndexOutOfRange):
        bench.run(model)
    bench.put(ids=np.array([3]))
    np.testing.assert_allclose(bench.run(model)["y"], normal(4, 2)[3:] @ np.exp(normal(2, 2)), atol=1e-6)


def test_an_empty_batch_gives_zero_gradients():
    bench = Workbench(x=normal(0, 3), w=normal(3, 3))
    ops = [*LAYER["ops"], op("reshape", "src=y dst=z", dst={"dims": [3, 0]})]
    results = bench.train(program(["x", "w"], ops, ["z"], wrt=["w", "x"]), z=normal(3, 0))
    assert results["diff_x"].shape == (0, 3)
    np.testing.assert_array_equal(results["diff_w"], np.zeros((3, 3)))


def test_over_http_a_program_shows_its_plan_and_runs_by_id():
    with tw.connect(engine="cpu") as session:
        layer = session.primitive(tw.Program(**LAYER, prop="forward_training"))
        x, w = session.upload(normal(2, 3)), session.upload(normal(3, 3))
        out = layer(x=x, w=w)
        gradient = layer.backward()(x=x, w=w, workspace=out.workspace, diff_y=np.ones((2, 3))).diff_w
        y = np.tanh(normal(2, 3) @ normal(3, 3))
        np.testing.assert_allclose(gradient, normal(2, 3).T @ (1 - y * y), atol=1e-5)

        id = session.primitive(LAYER).id
        described = session._queue.driver.run(session._queue.endpoint.ask("GET", f"/v1/primitives/{id}"))
    (step,) = described["plan"]["steps"]
    assert (step["ops"], step["launches"], described["plan"]["launches"]) == (["ops[0]", "ops[1]"], 1, 1)
    assert step["descriptor"]["kind"] == "matmul"
    assert resolve_json(described["descriptor"]).id_on("cpu") == id
