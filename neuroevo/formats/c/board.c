/* Written by neuroevo: runs the self-test on Arm's MPS2 board with a Cortex-M3, as QEMU emulates it.
 *
 *     arm-none-eabi-gcc -mcpu=cortex-m3 -Os -ffreestanding -nostdlib -T ${stem}_board.ld \
 *         ${stem}.c ${stem}_test.c ${stem}_board.c -lgcc -o ${stem}.elf
 *     qemu-system-arm -M mps2-an385 -nographic -semihosting -icount shift=6 -kernel ${stem}.elf
 */
#include "${stem}.h"

/* The board's first timer counts down once in 40 ns. With -icount shift=6 an instruction takes 64 ns. */
#define TIMER_CONTROL (*(volatile uint32_t *)0x40000000u)
#define TIMER_VALUE (*(volatile uint32_t *)0x40000004u)
#define TIMER_RELOAD (*(volatile uint32_t *)0x40000008u)
#define INSTRUCTIONS(counts) ((uint32_t)((counts) * 40 / 64))

#define UNTOUCHED 0xa5c3a5c3u
#define WATCHED_WORDS ${watched} /* of the stack */

extern uint32_t stack_top[], zeroed_start[], zeroed_end[]; /* from the linker script */
int ${name}_self_test(${result} (*step)(${name}_state *, const float *, float *));

static uint64_t all_counts, most_counts;
static uint32_t steps, most_stack;

/* Asks the emulator, or a debugger, for a service. */
static void semihost(uint32_t service, uintptr_t argument)
{
    register uint32_t r0 __asm__("r0") = service;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void say(const char *words)
{
    semihost(0x04, (uintptr_t)words);
}

static void say_number(uint32_t number, const char *words)
{
    char digits[11], *first = &digits[10];
    *first = 0;
    do {
        *--first = (char)('0' + number % 10);
    } while (number /= 10);
    say(first);
    say(words);
}

static void finish(int passed)
{
    for (;;) semihost(0x18, passed ? 0x20026 : 0x20023);
}

static ${result} measured_step(${name}_state *state, const float *input, float *output)
{
    volatile uint32_t *top, *word;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (word = top - WATCHED_WORDS; word < top; word++) *word = UNTOUCHED;

    uint32_t before = TIMER_VALUE;
    ${result} result = ${name}_step(state, input, output);
    uint32_t counts = before - TIMER_VALUE;

    for (word = top - WATCHED_WORDS; word < top && *word == UNTOUCHED; word++) continue;
    if (4 * (uint32_t)(top - word) > most_stack) most_stack = 4 * (uint32_t)(top - word);
    if (counts > most_counts) most_counts = counts;
    all_counts += counts;
    steps++;
    return result;
}

void start(void)
{
    for (volatile uint32_t *word = zeroed_start; word < zeroed_end; word++) *word = 0;
    TIMER_RELOAD = TIMER_VALUE = UINT32_MAX;
    TIMER_CONTROL = 1;

    int differences = ${name}_self_test(measured_step);
    say_number((uint32_t)differences, " of ");
    say_number(steps, " steps differ from the policy\nRAM: ");
    say_number(sizeof(${name}_state), " bytes of state, and ");
    say_number(most_stack, " of stack\ninstructions a step: ");
    say_number(INSTRUCTIONS(all_counts / steps), " on average, and ");
    say_number(INSTRUCTIONS(most_counts), " at most\n");
    finish(differences == 0);
}

static void fault(void)
{
    say("the processor faulted\n");
    finish(0);
}

/* What the processor reads at address 0: its stack, and where to go on a reset, an NMI and a hard fault. */
__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {start, fault, fault}};
