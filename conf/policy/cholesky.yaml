name: cholesky
max_condition: 100 # of the Cholesky factor
