Code.require_file("compat/machine.exs", __DIR__)

defmodule Rexla.CompatibilityTest do
  # The machines on which EXLA fails, and what Rexla does there. See docs/internals/compatibility.md.
  use Rexla.Machine

  test "Quadro M2000: takes memory as it is needed, so a two-element dot works", %{folder: folder} do
    on boot(folder, REXLA_SIM_PROFILE: "m2000") do
      Rexla.Client.fetch!(:cuda)
      assert count("peak_bytes") == 0

      # What is left to a second program when the first has taken 90%.
      simulate(TAKEN: 3_800_000_000)
      dot = "graph main(%x: f32[2]) {\n%y = dot %x, %x left=[0] right=[0]\nreturn %y\n}"

      assert run(dot, [<<3.0::float-32-little, 4.0::float-32-little>>]) ==
               <<25.0::float-32-little>>

      assert count("peak_bytes") in 1..(8 * 1024 ** 2)
    end
  end

  for profile <- ["p100", "a100"] do
    test "#{profile} on driver 550: old PTX, compiled in parallel, with its own math",
         %{folder: folder} do
      on boot(folder, REXLA_SIM_PROFILE: unquote(profile)) do
        Rexla.Client.fetch!(:cuda)
        at_once = if Rexla.Client.fetch!(:host).description =~ " 1 thread", do: 1, else: 2
        simulate(JIT_OVERLAP: at_once)

        # Two products are never one kernel.
        Rexla.Executable.compile("""
        graph main(%x: f32[16,16], %y: f32[16,32]) {
          %first = dot %x, %x left=[1] right=[0]
          %a = erf %first
          %second = dot %a, %y left=[1] right=[0]
          %b = sin %second
          return %b
        }
        """)

        assert count("jit_peak") >= at_once
        assert count("jit_smallest_stack") >= 32 * 1024 ** 2
        assert_works()
        assert [_, _ | _] = ptx()

        for text <- ptx() do
          assert text =~ ~r/^\.version [4-7]\./m
          refute text =~ ~r/\.extern\s+\.func|__nv_/
        end
      end
    end
  end

  test "RTX 5090: no code for exactly another chip, and f16 and bf16 sort", %{folder: folder} do
    on boot(folder, REXLA_SIM_PROFILE: "rtx5090") do
      assert_works()

      for {type, [one, two, minus]} <- [
            f16: [0x3C00, 0x4000, 0xC200],
            bf16: [0x3F80, 0x4000, 0xC040]
          ] do
        sort = "graph main(%x: #{type}[3]) {\n%y = sort %x\nreturn %y\n}"
        bytes = fn halves -> for half <- halves, into: <<>>, do: <<half::16-little>> end
        assert run(sort, [bytes.([two, minus, one])]) == bytes.([minus, one, two])

        square =
          "graph main(%x: #{type}[4096,4096]) {\n%y = dot %x, %x left=[1] right=[0]\nreturn %y\n}"

        assert warnings(fn -> Rexla.Executable.compile(square) end) == []
      end

      assert [_ | _] = ptx()
      refute Enum.any?(ptx(), &(&1 =~ ~r/\.target sm_\d+[a-z]/))
    end
  end

  test "the wrong cuDNN: looks for no library but the driver", %{folder: folder} do
    log = Path.join(folder, "loader")
    on(boot(folder, LD_DEBUG: "files", LD_DEBUG_OUTPUT: log), do: assert_works())

    text = Enum.map_join(Path.wildcard(log <> ".*"), &File.read!/1)
    asked = Regex.scan(~r/file=(?:\S*\/)?(lib(?:cu|nv|nccl)\S*) /, text, capture: :all_but_first)
    assert Enum.uniq(asked) == [["libcuda.so.1"]]
  end

  test "H800 with CUDA 11.8: runs no ptxas, and a module that lacks a symbol raises",
       %{folder: folder} do
    for tool <- ~w(ptxas nvlink nvcc) do
      File.write!(Path.join(folder, tool), "#!/bin/sh\n: > #{folder}/ran\nexit 1\n")
      File.chmod!(Path.join(folder, tool), 0o755)
    end

    on boot(folder, REXLA_SIM_PROFILE: "h800", PATH: "#{folder}:#{System.get_env("PATH")}") do
      assert_works()
      refute Enum.any?(ptx(), &(&1 =~ "sm_90a"))
      simulate(FAIL: "cuModuleGetFunction:1:500:always")

      assert_raise Rexla.Error, ~r/cuModuleGetFunction failed with CUDA error 500/, fn ->
        add(7)
      end

      simulate(FAIL: "")
      assert add(7) == [8, 9, 10]
    end

    refute File.exists?(Path.join(folder, "ran"))
  end

  test "a driver that refuses specialised kernels gets portable ones, and one warning a rung",
       %{folder: folder} do
    on boot(folder, REXLA_SIM_REFUSE: ">sm_50") do
      report = fn -> assert %{ok: true} = Rexla.Doctor.report(client: :cuda) end
      assert [tuned, product] = warnings(fn -> Enum.each(1..2, fn _ -> report.() end) end)
      assert tuned =~ ~r/tuned kernel.*portable.*CUDA error 218/
      assert product =~ ~r/mma kernel.*CUDA error 218/
    end
  end

  @as_first_process ~w(unshare --map-root-user --pid --fork --kill-child)
  allowed? =
    System.find_executable("unshare") != nil and
      match?(
        {_, 0},
        System.cmd("unshare", tl(@as_first_process) ++ ["true"], stderr_to_stdout: true)
      )

  if not allowed?, do: @tag(skip: "this machine does not allow a PID namespace")

  test "the VM may be PID 1", %{folder: folder} do
    on boot(folder, [REXLA_DISK_CACHE: Path.join(folder, "cache")], @as_first_process) do
      assert System.pid() == "1"
      assert_works()
      assert add(1) == [2, 3, 4]
    end
  end
end
