"""What nodes compute, as polynomials. It knows no norm and no rule."""
