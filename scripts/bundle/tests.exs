# Runs the ExUnit suite without Mix, from the bundle's folder.

Application.put_all_env(Config.Reader.read!("config/config.exs", env: :test))
{:ok, _} = Application.ensure_all_started(:rexla)

if Rexla.Client.fetch!().platform != :cuda, do: raise("there is no usable GPU")

Code.require_file("test/test_helper.exs")
Enum.each(Path.wildcard("test/**/*_test.exs"), &Code.require_file/1)
