import re
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tensorwire._demo.digits import load_digits
from tensorwire._demo.network import Network


@pytest.mark.slow
@pytest.mark.opencl_sample()
def test_the_demo_reaches_its_accuracy(engine_name):
    done = subprocess.run(
        [sys.executable, "-m", "tensorwire", "demo", "--engine", engine_name], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    correct, total = map(int, re.search(r"\((\d+) of (\d+)\)", done.stdout).groups())
    assert total == 360 and correct / total >= 0.98


def test_no_held_out_image_is_trained_on():
    training, held_out = load_digits(np.random.default_rng(0))
    assert (len(training.labels), len(held_out.labels)) == (1437, 360)
    assert not {image.tobytes() for image in training.images} & {image.tobytes() for image in held_out.images}


def test_a_prediction_does_not_depend_on_the_other_held_out_images(session):
    _, (images, _) = load_digits(np.random.default_rng(0))
    network = Network(session, np.random.default_rng(0))
    assert_allclose(network.predict(images[:2]).numpy(), network.predict(images[:50]).numpy()[:2], atol=1e-6)
