defmodule Rexla.MistakesTest do
  # Options and modules that were not what the user meant. One test changes Nx's configuration.
  use Rexla.Case, async: false

  defp ways_to_give(backend) do
    [host, device] = [plain([1]), Nx.tensor([1])]

    [
      fn -> Nx.default_backend(backend) end,
      fn -> Nx.global_default_backend(backend) end,
      fn -> Nx.with_default_backend(backend, fn -> :ok end) end,
      fn -> Nx.tensor([1], backend: backend) end,
      fn -> Nx.tensor(1, backend: backend) end,
      fn -> Nx.tensor(device, backend: backend) end,
      fn -> Nx.iota({2}, backend: backend) end,
      fn -> Nx.eye(2, backend: backend) end,
      fn -> Nx.from_binary(<<1>>, :u8, backend: backend) end,
      fn -> Nx.Constants.pi(:f32, backend: backend) end,
      fn -> Nx.backend_copy(host, backend) end,
      fn -> Nx.backend_transfer(device, backend) end,
      fn -> Nx.from_pointer(backend, Nx.to_pointer(device), {:s, 32}, {1}) end
    ]
  end

  test "the backend refuses unknown options wherever they are given" do
    for {option, wanted} <- [
          {[device: :cuda], ~r/unknown option :device .* Did you mean client: :cuda\?/},
          {[device: 1], ~r/Did you mean device_id: 1\?/},
          {[client: :host, clinet: :cuda], ~r/Did you mean client: :cuda\?/},
          {[colour: :red], ~r/:colour for Rexla.Backend. Its options are :client, :device_id/},
          {[:cuda], ~r/takes a keyword list of options, got: \[:cuda\]/}
        ],
        give <- ways_to_give({Rexla.Backend, option}),
        do: assert_raise(ArgumentError, wanted, give)

    configure(:nx, :default_backend, {Rexla.Backend, device: :cuda})
    assert_raise ArgumentError, ~r/unknown option :device/, fn -> Nx.iota({2}) end
  end

  test "the compiler refuses near misses of its options" do
    for {key, meant} <- [
          clinet: :client,
          Client: :client,
          device: :client,
          deviceid: :device_id,
          precison: :precision,
          hook: :hooks,
          lazy_transfer: :lazy_transfers,
          cahce: :cache,
          debug?: :debug
        ],
        opts = [{key, :x}, compiler: Rexla],
        give <- [
          fn -> Nx.Defn.jit_apply(& &1, [1], opts) end,
          fn -> Nx.Defn.compile(& &1, [1], opts) end,
          fn -> Nx.Defn.to_backend(opts) end,
          fn -> Rexla.explain(& &1, [1], opts) end
        ],
        do: assert_raise(ArgumentError, ~r/Did you mean #{meant}: :x\?/, give)
  end

  test "the compiler passes over the keys of other libraries" do
    nx = ~w(batch_keys garbage_collect max_concurrency on_conflict backend)a
    axon = ~w(mode seed print_values global_layer_options raise_on_none loss_scale strict?)a
    bumblebee = ~w(compile cache_dir preallocate_params batch_size type)a

    exla =
      ~w(run_options use_spmd module_compilation within_defn_compiler callback_server_pid mesh
         input_shardings num_partitions num_replicas check_recompilation device_type)a

    for key <- nx ++ axon ++ bumblebee ++ exla,
        do: assert_close(Rexla.jit_apply(& &1, [1], [{key, nil}]), plain(1))
  end

  test "the compiler given as a backend, and the backend as a compiler, name each other" do
    for give <- ways_to_give(Rexla),
        do: assert_raise(ArgumentError, ~r/Did you mean Rexla.Backend\?/, give)

    opts = [compiler: Rexla.Backend]

    for give <- [
          fn -> Nx.Defn.jit_apply(& &1, [1], opts) end,
          fn -> Nx.Defn.compile(& &1, [1], opts) end,
          fn -> Nx.Defn.to_backend(opts) end,
          fn -> Nx.Serving.run(Nx.Serving.jit(& &1, opts), Nx.Batch.stack([1])) end
        ],
        do: assert_raise(ArgumentError, ~r/Did you mean Rexla\?/, give)
  end
end
