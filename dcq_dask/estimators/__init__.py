"""Estimators with the interfaces of scikit-learn, nilearn and skfolio."""
