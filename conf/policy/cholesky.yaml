name: cholesky
limit: spectrum # or entries, which keeps a large covariance almost diagonal
max_condition: 30 # of the Cholesky factor
