"""Rows with missing values (NaN): their exact marginal densities, conditional means and E-step."""
