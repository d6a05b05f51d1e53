"""The registry of stored classes: the tag that identifies each one in a file, and where it is defined.

A tag is part of the file format and never changes. A class path is not: after a move or a rename, update it
here. Paths are strings so that a module is imported only when a file contains one of its classes.
"""

from collections.abc import Iterable

_REGISTRY = (
    ("transport", "vbrefine.transforms.transport:Transport"),
    ("gaussian", "vbrefine.transforms.gaussian:Gaussian"),
    ("conditional_scale", "vbrefine.transforms.conditional_scale:ConditionalScale"),
    ("sinh_arcsinh", "vbrefine.transforms.sinh_arcsinh:SinhArcsinh"),
    ("quantile_map", "vbrefine.transforms.quantile_map:QuantileMap"),
    ("monotone_spline", "vbrefine.transforms.monotone_spline:MonotoneSpline"),
    ("log_ratios", "vbrefine.transforms.log_ratios:LogRatios"),
    ("rotation", "vbrefine.transforms.rotation:Rotation"),
    ("autoregressive_flow", "vbrefine.transforms.autoregressive_flow:AutoregressiveFlow"),
    ("cholesky_rows", "vbrefine.transforms.cholesky_rows:CholeskyRows"),
    ("conditional_gaussian", "vbrefine.transforms.conditional_gaussian:ConditionalGaussian"),
    ("crossed_effects", "vbrefine.transforms.crossed_effects:CrossedEffects"),
    ("shared_scale_effects", "vbrefine.transforms.shared_scale_effects:SharedScaleEffects"),
    ("encoder", "vbrefine.transforms.encoder:Encoder"),
    ("encoder_features", "vbrefine.transforms.encoder:FeatureMap"),
    ("encoder_network", "vbrefine.transforms.encoder:Network"),
    ("discrete_factors", "vbrefine.distributions.discrete:DiscreteFactors"),
    ("mixture", "vbrefine.distributions.mixture:Mixture"),
    ("mixture_component", "vbrefine.distributions.mixture:MixtureComponent"),
    ("defensive_component", "vbrefine.distributions.mixture:DefensiveComponent"),
    ("student_t_mixing", "vbrefine.distributions.mixture:StudentTMixing"),
    ("label_symmetry", "vbrefine.transforms.label_symmetry:LabelSymmetry"),
    ("point_estimate_product", "vbrefine.distributions.point_estimates:PointEstimateProduct"),
    ("factor_product", "vbrefine.distributions.exponential_families.product:FactorProduct"),
    ("conjugate_factor", "vbrefine.distributions.exponential_families.base:Factor"),
    ("point_mass_factor", "vbrefine.distributions.exponential_families.base:PointMass"),
    ("categorical_factor", "vbrefine.distributions.exponential_families.categorical:Categorical"),
    ("dirichlet_factor", "vbrefine.distributions.exponential_families.dirichlet:Dirichlet"),
    ("beta_factor", "vbrefine.distributions.exponential_families.dirichlet:Beta"),
    ("gamma_factor", "vbrefine.distributions.exponential_families.gamma:Gamma"),
    ("normal_factor", "vbrefine.distributions.exponential_families.normal:Normal"),
    ("wishart_factor", "vbrefine.distributions.exponential_families.wishart:Wishart"),
    ("latent_gaussian", "vbrefine.latent.distribution:LatentGaussianDistribution"),
    ("truncated_latent_gaussian", "vbrefine.latent.truncation:TruncatedLatentGaussian"),
    ("conditional_gaussians", "vbrefine.latent.conditional:ConditionalGaussians"),
    ("site_expansion", "vbrefine.latent.sites:Expansion"),
    ("check", "vbrefine.diagnostics.checks:Check"),
    ("stage", "vbrefine.runtime.stage:Stage"),
    ("checkpoint", "vbrefine.runtime.checkpoint:Checkpoint"),
    ("importance_state", "vbrefine.refiners.importance:ImportanceState"),
    ("mcmc_state", "vbrefine.refiners.mcmc_state:MCMCState"),
    ("snaper_state", "vbrefine.adaptation.snaper:SnaperState"),
    ("nuts_state", "vbrefine.refiners.nuts:NUTSState"),
    ("smc_state", "vbrefine.refiners.smc:SMCState"),
    ("ensemble_state", "vbrefine.refiners.ensemble:EnsembleState"),
)


def index_registry(entries: Iterable[tuple[str, str]]) -> tuple[dict[str, str], dict[str, str]]:
    """Map tags to class paths, and class paths to tags. Raises ValueError if either occurs twice."""
    class_paths, tags = dict[str, str](), dict[str, str]()
    for tag, class_path in entries:
        if tag in class_paths or class_path in tags:
            raise ValueError(f"Duplicate tag or class path in the registry entry {(tag, class_path)}.")
        class_paths[tag], tags[class_path] = class_path, tag
    return class_paths, tags


CLASS_PATH_BY_TAG, TAG_BY_CLASS_PATH = index_registry(_REGISTRY)
