from hypothesis import strategies as st

seeds = st.integers(0, 2**32)
channel_counts = st.sampled_from([1, 2, 3, 5, 7, 8, 13, 16, 17, 24, 31, 37, 64, 67])


@st.composite
def slidings(draw, pooling=False):
    """(height, width), kernel, and the other sizes of a window that fits."""
    kernel, stride, dilation = (draw(st.tuples(st.integers(1, most), st.integers(1, most))) for most in (5, 4, 3))
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = tuple(draw(st.tuples(*[st.integers(0, span // 2 if pooling else span + 1)] * 2)) for span in spans)
    size = tuple(max(1, span - sum(pair)) + draw(st.integers(0, 9)) for span, pair in zip(spans, padding, strict=True))
    return size, kernel, {"stride": stride, "padding": padding, "dilation": dilation}
