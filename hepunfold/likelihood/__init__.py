"""The binned likelihood that the posterior methods, the profile fit and the toys share.

The modules use these symbols:

theta
    The nuisance parameters.
t, `truth`
    The yield parameters: the fitted truth bins, and any fake yields and interpolated bins.
kappa(theta), `signal_factors`
    The factor on the folded signal in each measured bin.
g(theta), `yield_scale`
    The mean of kappa over the measured bins to which a truth bin migrates.
y = g t, `yields`
    The variables on which priors and penalties are defined.
`points`
    (theta, y / prior.scale), the dimensionless coordinates of the solvers and samplers.
"""
