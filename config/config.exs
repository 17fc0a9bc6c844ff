import Config

# The tests run on whichever client is the default, and must print the same on each. They
# leave the user's cache alone.
if config_env() == :test do
  config :rexla, add_backend_on_inspect: false, compiler_hint: false, disk_cache: false
end
