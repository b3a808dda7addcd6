import java.lang.management.ManagementFactory;

/** Spends its time in `hot`, on a thread named `worker`. */
public class Hot extends Thread {
    static volatile long sink;

    static long hot(int rounds) {
        long sum = 0;
        for (int n = 0; n < rounds; n++) sum = sum * 31 + (sum >>> 7 ^ n);
        return sum;
    }

    static void caller(int rounds) {
        sink = hot(rounds);
    }

    public void run() {
        var clock = ManagementFactory.getThreadMXBean();
        long end = clock.getCurrentThreadCpuTime() + 1_000_000 * Long.parseLong(System.getenv("PACE_MS"));
        while (clock.getCurrentThreadCpuTime() < end) caller(5_000_000);
    }

    public static void main(String[] arguments) throws Exception {
        for (int n = 0; n < 30_000; n++) caller(100);
        ManagementFactory.getThreadMXBean();
        var worker = new Hot();
        worker.setName("worker");
        System.out.println("ready");
        System.in.read();
        worker.start();
        worker.join();
        System.out.println("done");
        System.in.read();
    }
}
