import numpy as np

from tests.onnx_cases.adapter import maps, need


def by_heads(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


@maps("Attention")
def attention(ops, node):
    past, lengths = (node.input(4), node.input(5)), node.input(6)
    need(len(node.output_types) == (1 if past[0] is None else 3), "the scores as an output")
    q = by_heads(node.inputs[0], node.get("q_num_heads"))
    k, v = (by_heads(each, node.get("kv_num_heads")) for each in node.inputs[1:3])
    options = {"causal": bool(node.get("is_causal")), "cap": node.get("softcap", 0.0), "lengths": lengths}
    options["span"] = node.get("left_window_size", -1), node.get("right_window_size", -1)
    if "scale" in node.attributes:
        options["scale"] = node.get("scale")
    present = ()
    if past[0] is not None:
        present = k, v = ops.concat(past[0], k, axis=2), ops.concat(past[1], v, axis=2)
        options["offset"] = past[0].shape[2]
    if (mask := node.input(3)) is not None:
        options["mask" if mask.dtype == np.bool_ else "bias"] = mask
        # A short mask leaves the other keys out, but they still count for the places of the queries.
        if lengths is not None and mask.shape[-1] < k.shape[2]:
            need(lengths.max() <= mask.shape[-1], "a mask that is shorter than the sequences")
        k, v = k[:, :, : mask.shape[-1]], v[:, :, : mask.shape[-1]]
    y = ops.attention(q, k, v, **options)
    y = y if node.inputs[0].ndim == 4 else y.swapaxes(1, 2).reshape(*node.inputs[0].shape[:2], -1)
    return (y, *present)
