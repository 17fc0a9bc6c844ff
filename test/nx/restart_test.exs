Code.require_file("../core/support.exs", __DIR__)

defmodule Rexla.RestartTest do
  use ExUnit.Case, async: true
  import Rexla.CoreSupport

  test "ops say when the application is stopped, and tensors outlive its purge" do
    in_new_vm do
      {:ok, _} = Application.ensure_all_started(:rexla)
      Nx.default_backend(Rexla.Backend)
      {x, double} = {Nx.iota({3}), &Rexla.jit_apply(fn x -> Nx.add(x, x) end, [&1])}
      uses = [&Nx.add(&1, &1), double]
      works = fn -> for use <- uses, do: assert(Nx.to_list(use.(x)) == [0, 2, 4]) end
      modules = Application.spec(:rexla, :modules)

      for {stop?, steps} <- [
            {true, []},
            {true, [:purge, :delete, :purge]},
            {true, [:purge, :delete]},
            {false, [:purge, :load_file]}
          ] do
        works.()

        if stop? do
          :ok = Application.stop(:rexla)
          assert Rexla.Telemetry.measure() == :ok

          for use <- [&Nx.cos/1, fn _ -> Nx.iota({9}) end | uses] do
            assert_raise Rexla.Error, ~r/application is not running/, fn -> use.(x) end
          end
        end

        for step <- steps, module <- modules do
          refute match?({:error, _}, apply(:code, step, [module]))
        end

        {:ok, _} = Application.ensure_all_started(:rexla)
        works.()
      end
    end
  end

  test "a block that is being profiled outlives the application" do
    in_new_vm do
      {:ok, _} = Application.ensure_all_started(:rexla)
      assert {:ok, %{kernels: []}} = Rexla.profile_block(fn -> Application.stop(:rexla) end)
    end
  end

  test "after the library itself has been purged, new tensors work" do
    in_new_vm do
      sum = fn -> {4} |> Nx.iota(backend: Rexla.Backend) |> Nx.sum() |> Nx.to_number() end
      assert sum.() == 6
      :ok = Application.stop(:rexla)
      modules = [:rexla_nif | Application.spec(:rexla, :modules)]
      for step <- [:purge, :delete, :purge], module <- modules, do: apply(:code, step, [module])
      {:ok, _} = Application.ensure_all_started(:rexla)
      assert sum.() == 6
    end
  end
end
