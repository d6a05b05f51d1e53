"""Fit one model to many data sets on a Dask cluster. Needs the `dask` extra."""

import numpy as np
import pymc as pm
from dask.distributed import Client, LocalCluster

import vbrefine as vb


def main():
    rng, datasets = np.random.default_rng(0), {}
    for shop in range(8):
        price = rng.normal(size=30)
        datasets[f"shop_{shop}"] = {"price": price, "sales": 5 - 0.3 * shop * price + rng.normal(size=30)}

    with pm.Model() as model:
        price = pm.Data("price", np.zeros(30))
        sales = pm.Data("sales", np.zeros(30))
        level = pm.Normal("level", 0, 10)
        elasticity = pm.Normal("elasticity", 0, 3)
        noise = pm.HalfNormal("noise", 2)
        pm.Normal("y", level + elasticity * price, noise, observed=sales)

    # A worker process runs one data set at a time, so give each one thread.
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        # A second run computes only the results that are missing from shops/.
        results = vb.refine_many(model, datasets, client, store="shops", random_seed=0)

    for name, tree in results.items():
        if isinstance(tree, Exception):
            print(f"{name}: failed: {tree}")
        else:
            print(f"{name}: elasticity {tree['posterior']['elasticity'].mean():.2f}, {tree.attrs['verdict']}")


if __name__ == "__main__":  # each worker process imports this file
    main()
