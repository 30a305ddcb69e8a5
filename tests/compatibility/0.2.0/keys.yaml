search:
  key: [first-example, second-example]
  priority: 1
  cache_group: shared
nightly:
  key: third-example
  max_open_requests: 32
  tokens_per_minute: 200000
