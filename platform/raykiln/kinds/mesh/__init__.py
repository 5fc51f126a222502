"""Surrogates for solvers on meshes: Transolver and Transolver++."""
