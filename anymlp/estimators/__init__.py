"""What the estimators of `anymlp.sklearn` and `anymlp.tables` share: scikit-learn's conventions."""

try:
    import narwhals  # noqa: F401
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "anymlp.sklearn needs scikit-learn and narwhals: install anymlp's 'sklearn' extra"
    ) from error
