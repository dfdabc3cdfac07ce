"""Running the kernels of training, and comparing them with the reference."""

import numpy as np

from rowmax.api.call import Call, kernel_for
from rowmax.descriptions.training import Backward, Tangent, differentiable, with_dropout, with_state
from rowmax.testing import reference_attention
from rowmax.testing.reference_training import reference_gradients, reference_tangents
from support.arrays import TOLERANCE, assert_close, normal
from support.executors import call_of, executor


class Training:
    """One call of attention on a target, with its arguments by name."""

    def __init__(self, target, form, *operands, dropout_p=None, seed=None, **options):
        call = call_of(form, *operands, **options)
        self.target, self.attention = target, call.description
        names = [argument.name for argument in self.attention.declare().arguments]
        self.arguments = dict(zip(names, call.values, strict=True))
        if dropout_p is not None:
            self.attention = with_dropout(self.attention)
            self.arguments |= {"dropout_p": np.float32([dropout_p]), "seed": np.int64([seed])}
        self.wrt = differentiable(self.attention)

    def run(self, description, **more):
        declaration, given = description.declare(), self.arguments | more
        values = [given[argument.name] for argument in declaration.arguments]
        kernel = kernel_for(Call(description, values), self.target)
        results = executor(self.target).call(kernel, *values)
        names = [result.name for result in declaration.results]
        return dict(zip(names, results if len(names) > 1 else [results], strict=True))

    def forward(self):
        self.saved = self.run(with_state(self.attention))
        self.saved["saved_out"] = self.saved["out"]
        return self.saved

    def backward(self, grad_out, grad_lse=None):
        results = self.run(
            Backward(self.attention, self.wrt), **self.saved, grad_out=grad_out, grad_lse=grad_lse
        )
        return {name.removeprefix("grad_"): value for name, value in results.items()}

    def tangents(self, tangents):
        named = {f"tangent_{name}": value for name, value in tangents.items()}
        return self.run(Tangent(self.attention, self.wrt), **self.saved, **named)


def assert_gradient(actual, expected, dtype, name=""):
    """A gradient is a sum of many terms, so its error is measured against its largest element."""
    size = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    actual, tolerance = actual.astype(np.float64).reshape(expected.shape), TOLERANCE[np.dtype(dtype).name]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * size, err_msg=name)


def _reference_key(name, tables):
    return id(tables[int(name[5:])]) if name.startswith("table") else name


def check_gradients(target, q, k, v, tables=(), grad_out=None, **options):
    """Give `tables` in the order in which the mod first reads them. Returns the gradients."""
    training = Training(target, "dense", q, k, v, **options)
    saved = training.forward()
    assert_close(
        (saved["out"], saved["lse"]) if "lse" in saved else saved["out"],
        reference_attention(q, k, v, **options),
    )
    grad_out = normal(saved["out"].shape, saved["out"].dtype, 7) if grad_out is None else grad_out
    grad_lse = normal(saved["lse"].shape, seed=8) if "lse" in saved else None
    gradients = training.backward(grad_out, grad_lse)
    expected = reference_gradients(q, k, v, grad_out, grad_lse, tables=tables, **options)
    for name, actual in gradients.items():
        primal = np.atleast_1d(training.arguments[name])
        assert (actual.shape, actual.dtype) == (primal.shape, primal.dtype)
        assert_gradient(actual, expected[_reference_key(name, tables)], q.dtype, name)
    return gradients


def check_tangents(target, q, k, v, tables=(), **options):
    training = Training(target, "dense", q, k, v, **options)
    training.forward()
    primals = [(name, training.arguments[name]) for name in training.wrt]
    tangents = {name: normal(x.shape, x.dtype, 20 + n) for n, (name, x) in enumerate(primals)}
    by_key = {_reference_key(name, tables): tangent for name, tangent in tangents.items()}
    expected = reference_tangents(q, k, v, by_key, tables=tables, **options)
    for (name, actual), wanted in zip(training.tangents(tangents).items(), expected, strict=False):
        assert_gradient(actual, wanted, q.dtype, name)
