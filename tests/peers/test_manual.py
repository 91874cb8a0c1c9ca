import pytest

from tests.helpers import run_python


@pytest.mark.parametrize(
    ("page", "library"),
    [("scikit-learn", "sklearn"), ("pytorch", "torch"), ("conversion", "onnx"), ("safety", "mpi4py")],
)
def test_the_manuals_code_runs(page, library, tmp_path):
    pytest.importorskip(library)
    script = f"""
        import os
        from tests.helpers import run_page
        os.chdir({str(tmp_path)!r})
        run_page("docs/{page}.md")
    """
    assert "Warning" not in run_python(script).stderr
