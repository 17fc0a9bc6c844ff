# The suite runs on the default client, so the same tests cover CUDA where there is a GPU.
client = Rexla.Client.fetch!()
profile = System.get_env("REXLA_SIM_PROFILE")

if profile && client.platform != :cuda do
  raise "REXLA_SIM_PROFILE is #{profile}, but the default client is #{inspect(client)}"
end

nx? = Code.ensure_loaded?(Rexla.Backend)
if nx?, do: Nx.global_default_backend(Rexla.Backend)

# The suite gives the same functions every type and shape on purpose.
Application.put_env(:rexla, :check_recompilation, :infinity)

# Mix has deleted the protocols that it consolidated. Loading one is then a replacement of code, which
# would make functions trace again in the middle of a test that counts traces.
for folder <- :code.get_path(),
    Path.basename(folder) == "consolidated",
    file <- File.ls!(folder) do
  file |> Path.rootname() |> String.to_atom() |> Code.ensure_loaded()
end

left_out =
  for {tag, true, why} <- [
        {:cuda, client.platform != :cuda, "there is no GPU"},
        {:card, client.platform != :cuda or profile != nil, "there is no real GPU"},
        {:two_gpus, Rexla.Client.device_count(:cuda) < 2, "there are not two GPUs"},
        {:distributed, System.find_executable("erl") == nil, "erl is not on PATH"},
        {:cc, System.find_executable("cc") == nil, "cc is not on PATH"},
        {:host_only, profile != nil, "they are too heavy for the simulator"},
        {:pretrained, true, "they take minutes and run with --only pretrained"},
        {:donation, not function_exported?(Nx, :donatable, 1), "Nx.donatable/1 is absent"},
        {:axon, not Code.ensure_loaded?(Axon), "Axon is absent"},
        {:bumblebee, not Code.ensure_loaded?(Bumblebee), "Bumblebee is absent"},
        {:scholar, not Code.ensure_loaded?(Scholar.Cluster.KMeans), "Scholar is absent"},
        {:weights, System.get_env("REXLA_MODELS") == nil, "REXLA_MODELS is not set"}
      ] do
    {tag, why}
  end

stack = if nx?, do: "Nx #{Application.spec(:nx, :vsn)}", else: "no Nx"
IO.puts("Testing on #{client.description} with #{stack}")
if not nx?, do: IO.puts("Left out: the Nx layer and all tests outside test/core, as Nx is absent")
for {tag, why} <- left_out, do: IO.puts("Left out: tests tagged #{inspect(tag)}, as #{why}")

ExUnit.start(exclude: Keyword.keys(left_out), assert_receive_timeout: 10_000, timeout: 300_000)
