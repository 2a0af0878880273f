"""The search classes and the cross-validation functions, which take over scikit-learn's fits."""
