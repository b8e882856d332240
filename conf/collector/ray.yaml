name: ray
workers: 2
cpus_per_worker: 1
ray_init: # keywords of ray.init
  address: null # null starts Ray on this machine
  include_dashboard: false
  log_to_driver: false # true shows what the workers print
