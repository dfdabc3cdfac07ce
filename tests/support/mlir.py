"""Attention in MLIR as a user would write it. A tensor's axes are named by letters, as in einsum."""

IDENTITY = "iree_linalg_ext.yield %s : f32"


def tensor(axes, sizes, element="f32"):
    return f"tensor<{''.join(f'{sizes[axis]}x' for axis in axes)}{element}>"


def attention_op(
    axes,
    sizes,
    *,
    element="f32",
    mask="i1",
    region=IDENTITY,
    score="f32",
    scale="f32",
    names=("%q", "%k", "%v"),
    result="%result",
):
    """`axes` is "Q K V [MASK] OUT". Uses %scale and %mask. The loops are in the order of `sizes`."""
    *inputs, out = (word.strip("-") for word in axes.split())
    maps = [f"affine_map<({', '.join(sizes)}) -> ({', '.join(word)})>" for word in (*inputs, out)]
    maps.insert(3, f"affine_map<({', '.join(sizes)}) -> ()>")
    types = [tensor(word, sizes, mask if n == 3 else element) for n, word in enumerate(inputs)]
    lines, dynamic = [], []
    for axis in (axis for axis in out if sizes[axis] == "?"):
        n = next(n for n, word in enumerate(inputs) if axis in word)
        dynamic.append(f"{result}_{axis}")
        lines.append(f"{dynamic[-1]}_axis = arith.constant {inputs[n].index(axis)} : index")
        lines.append(f"{dynamic[-1]} = tensor.dim {names[n]}, {dynamic[-1]}_axis : {types[n]}")
    types.insert(3, scale)
    operands, out_type = [*names, "%scale", "%mask"][: len(types)], tensor(out, sizes, element)
    return f"""{" ".join(lines)} {result}_empty = tensor.empty({", ".join(dynamic)}) : {out_type}
    {result} = iree_linalg_ext.attention <indexing_maps = [{", ".join(maps)}]>
        ins({", ".join(operands)} : {", ".join(types)}) outs({result}_empty : {out_type}) {{
    ^bb0(%s: {score}):
        {region}
    }} -> {out_type}"""


def attention_module(axes, sizes, *, arguments=(), before=None, dialect="func", **options):
    """A function of Q, K, V, the mask and further `arguments`. `before` may define another scale."""
    *inputs, out = (word.strip("-") for word in axes.split())
    element = options.get("element", "f32")
    elements = [element] * 3 + [options.get("mask", "i1")]
    names = zip(("%q", "%k", "%v", "%mask"), inputs, elements, strict=False)
    declared = [*(f"{name}: {tensor(word, sizes, e)}" for name, word, e in names), *arguments]
    before = f"%scale = arith.constant 0.25 : {options.get('scale', 'f32')}" if before is None else before
    return f"""{dialect}.func @attend({", ".join(declared)}) -> {tensor(out, sizes, element)} {{
    {before}
    {attention_op(axes, sizes, **options)}
    {dialect}.return %result : {tensor(out, sizes, element)}
}}"""
