"""What nodes compute, as polynomials. It knows no norm and no rule.

One tensor is chosen as x. Each tensor after it then has a *value*: a polynomial, and a layout that
says which axes of x its own axes are. With x of shape [2, 8] and g of shape [8]:

    m = ReduceMean(x, axes=[-1])     E[x]               layout (axis −2, axis −1 at length 1)
    d = Sub(x, m)                    x − E[x]           layout (axis −2, axis −1)
    y = Mul(d, g)                    g·x − g·E[x]       layout (axis −2, axis −1)

Start with `evaluate`, which walks the graph. `handlers` lists the operators, whose handlers are in
`arithmetic`, `reductions`, `movement` and `guards`, with the help of `operations`. `polynomial`,
`layout` and `value` are the data.
"""
